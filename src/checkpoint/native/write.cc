#include "checkpoint/native/write.h"

#include <deque>

#include "base/os/interrupt.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/disk.h"
#include "checkpoint/load.h"
#include "checkpoint/peft/adapter.h"
#include "checkpoint/peft/adapter_base.h"

namespace megalith {
namespace {

constexpr size_t kRoundsBetweenVotes = 16;

struct TensorFile {
  std::string name, header;
  std::vector<ShardGatherer::Piece> pieces;
};

// Which tensor goes in which file. Every rank computes the same plan.
struct FolderPlan {
  std::deque<NamedTensor> layouts;  // Which the pieces point to.
  std::vector<TensorFile> tensor_files;
  std::optional<TensorFilesPlan::File> copies;
  std::map<std::string, std::string> small_files;
};

void plan_files(const std::string& stem, const std::vector<NamedTensor>& tensors,
                const std::vector<std::pair<Role, std::string>>& prefixes,
                const CheckpointContents& contents, const ShardGatherer& gatherer,
                FolderPlan& plan) {
  const ParamTable& table = contents.model.params().table();
  std::vector<TensorHeading> headings;
  std::vector<std::vector<ShardGatherer::Piece>> pieces;
  for (const auto& [role, prefix] : prefixes) {
    for (const NamedTensor& named : tensors) {
      const NamedTensor& layout = plan.layouts.emplace_back(named);
      headings.push_back(
          {prefix + layout.name, gatherer.type_of(layout.param, role), layout.dimensions(table)});
      pieces.push_back(gatherer.pieces(layout, role));
    }
  }
  const bool one_file = stem == kAdapterStem;  // PEFT reads no shards.
  TensorFilesPlan files =
      plan_tensor_files(stem, headings, one_file ? INT64_MAX : contents.file_bytes,
                        stem == "model" ? contents.other_towers : nullptr);
  if (files.copies) plan.copies = files.copies;
  if (one_file) files.files[0].name = stem + ".safetensors";
  auto next = pieces.begin();
  for (const auto& [name, header, tensors] : files.files) {
    std::vector<ShardGatherer::Piece>& all =
        plan.tensor_files.emplace_back(TensorFile{name, header}).pieces;
    for (size_t i = 0; i < tensors; ++i, ++next) all.insert(all.end(), next->begin(), next->end());
  }
  if (!one_file) plan.small_files[files.index_name] = files.index;
}

// Writes several files in parallel, each on its own rank. In each round every writer gathers one
// piece, and then all write. Returns the files' digests.
std::vector<FileDigest> write_wave(const fs::path& folder, std::span<const TensorFile> files,
                                   ShardGatherer& gatherer, Consensus& consensus) {
  World& world = consensus.world();
  // The writers are spread over the ranks, so that they are on different nodes.
  const auto writer_of = [&](size_t file) { return int(file * world.size() / files.size()); };
  const TensorFile* mine = nullptr;
  size_t rounds = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    if (writer_of(i) == world.rank()) mine = &files[i];
    rounds = std::max(rounds, files[i].pieces.size());
  }

  std::optional<FileWriter> file;
  Hasher hasher;
  const ByteSink sink = [&](std::string_view bytes) {
    file.value().write(bytes);
    hasher.add(bytes);
  };
  // A writer that has failed goes on collecting, or the others would wait for it.
  const auto as_writer = [&](const std::function<void()>& work) {
    if (mine) consensus.attempt(work);
  };
  as_writer([&] {
    file.emplace(folder / mine->name);
    sink(mine->header);
  });
  Progress progress("saving", int64_t(rounds));
  for (size_t round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < files.size(); ++i) {
      if (round < files[i].pieces.size()) gatherer.collect(files[i].pieces[round], writer_of(i));
    }
    as_writer([&] {
      if (round < mine->pieces.size()) gatherer.emit(mine->pieces[round], sink);
    });
    // Without these votes, a rank with nothing left to send would wait for the whole save and time
    // out.
    if (round % kRoundsBetweenVotes == 0) consensus.vote();
    if (SaveInProgress::any()) progress.update(int64_t(round) + 1);
  }
  as_writer([&] { file.value().sync(); });
  consensus.vote();

  // Each digest's text is summed with the others' zeros, which takes log n steps and a gather n.
  constexpr size_t kWidth = 64;
  std::vector<float> letters(kWidth * files.size());
  const FileDigest own = hasher.digest();
  if (mine)
    std::ranges::copy(fmt::format("{} {} ", own.bytes, own.xxh3),
                      &letters[kWidth * (mine - files.data())]);
  world.host().run(
      collective::AllReduce{Tensor::on_host(letters.data(), DType::kF32, std::ssize(letters))});
  std::vector<FileDigest> digests;
  for (auto text = letters.begin(); text != letters.end(); text += kWidth) {
    const Values words = split(std::string(text, text + kWidth), ' ');
    digests.push_back({std::stoll(words[0]), words[1]});
  }
  return digests;
}

FileDigest write_copies(const fs::path& folder, const TensorFilesPlan::File& plan,
                        const StoredTensors& tensors) {
  FileWriter file(folder / plan.name);
  Hasher hasher;
  const ByteSink sink = [&](std::string_view bytes) {
    file.write(bytes);
    hasher.add(bytes);
  };
  sink(plan.header);
  stream_tensors(tensors, sink);
  file.sync();
  return hasher.digest();
}

// In fp32, and for adapters, the saved weights are the master weights already.
bool saves_masters(const ModelSpec& spec, DType type) { return type != DType::kF32 && !spec.lora; }

}  // namespace

int64_t checkpoint_bytes(const ModelSpec& spec, DType type, bool with_optimizer) {
  const int64_t weight = spec.lora ? 4 : size_of(type);
  const ParamTable table = table_of(spec);
  const int64_t optimizer = 4 * std::ssize(saved_state(table, saves_masters(spec, type)));
  return table.trained_count() * (weight + (with_optimizer ? optimizer : 0));
}

std::vector<Role> saved_roles(const Model& model, bool with_optimizer) {
  std::vector<Role> roles{model.spec().lora ? Role::kMaster : Role::kWeight};
  for (const StateTensor& state :
       saved_state(model.params().table(), saves_masters(model.spec(), model.type()))) {
    if (with_optimizer) roles.push_back(state.role);
  }
  return roles;
}

void write_checkpoint(const fs::path& folder, CheckpointContents contents, ShardGatherer& gatherer,
                      Consensus& consensus) {
  const ParamStore& params = contents.model.params();
  World& world = consensus.world();

  FolderPlan plan{.small_files = contents.side_files};
  const ModelSpec& spec = contents.model.spec();
  if (spec.lora) {
    plan.small_files[std::string(kAdapterConfigName)] = adapter_config_text(contents.config);
    std::vector<NamedTensor> tensors;
    std::set<std::string> names;
    for (const Naming& naming : contents.config.in_saved_adapters()) {
      for (const NamedTensor& tensor : name_adapter_tensors(naming, spec, params.table())) {
        if (names.insert(tensor.name).second) tensors.push_back(tensor);
      }
    }
    plan_files(std::string(kAdapterStem), tensors, {{Role::kMaster, ""}}, contents, gatherer, plan);
    contents.manifest.context = spec.max_positions;
    contents.manifest.base_settings = settings_of_base(spec);
  } else {
    plan.small_files["config.json"] = saved_config_text(contents.config, contents.model.type());
    plan_files("model", name_tensors(contents.config.in_weights(), spec, params.table()),
               {{Role::kWeight, ""}}, contents, gatherer, plan);
  }
  std::vector<std::pair<Role, std::string>> optimizer;
  for (const auto& [role, prefix] :
       saved_state(params.table(), saves_masters(spec, contents.model.type()))) {
    optimizer.emplace_back(role, std::string(prefix) + ".");
  }
  if (contents.with_optimizer) {
    plan_files("optimizer",
               name_tensors({"megalith"}, spec, params.table(), /*with_buffers=*/false), optimizer,
               contents, gatherer, plan);
    if (!contents.amax_history.empty())
      plan.small_files[std::string(kAmaxHistoryName)] = contents.amax_history;
  }

  consensus.together([&] { make_folders(folder); });
  for (std::span<const TensorFile> rest = plan.tensor_files; !rest.empty();) {
    const size_t count = std::min<size_t>(rest.size(), world.size());
    for (size_t i = 0;
         const FileDigest& digest : write_wave(folder, rest.first(count), gatherer, consensus))
      contents.manifest.files[rest[i++].name] = digest;
    rest = rest.subspan(count);
  }

  consensus.together([&] {
    if (world.rank() > 0) return;
    for (const auto& [name, digest] : contents.manifest.files) {
      if (std::ssize(MappedFile(folder / name).bytes()) == digest.bytes) continue;
      fail("{} is not as its writer left it; choose a --save that all the nodes see alike",
           (folder / name).string());
    }
    if (plan.copies)
      contents.manifest.files[plan.copies->name] =
          write_copies(folder, *plan.copies, *contents.other_towers);
    for (const auto& [name, bytes] : plan.small_files)
      contents.manifest.files[name] = FileDigest::of(bytes);
    plan.small_files[std::string(kManifestName)] = manifest_text(contents.manifest);
    write_small_files(folder, plan.small_files);
  });
}

}  // namespace megalith
