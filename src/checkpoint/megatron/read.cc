// Megatron-LM's two formats: a torch.save file for each rank, and torch_dist.
#include "base/strings.h"
#include "checkpoint/megatron/adam.h"
#include "checkpoint/megatron/args.h"
#include "checkpoint/megatron/chunks.h"
#include "checkpoint/megatron/dist_adam.h"

namespace megalith {
namespace {

constexpr int kMaxVirtualStages = 1 << 8;

// The earliest files hold no args, and then a config.json must stand in for them.
Architecture architecture_of(const PyValue& top, const std::string& origin,
                             const fs::path& folder) {
  if (!top["args"].is_none()) return megatron_architecture(top, origin);
  for (const fs::path& place : {folder, folder / ".."}) {
    if (!fs::exists(place / "config.json")) continue;
    const ModelConfig config = read_model_config(place);
    return {config.spec, config.dropout};
  }
  not_loaded(
      "{} stores no args, so the model's shape is unknown; put a Hugging Face config.json that "
      "describes it in {}",
      origin, folder.string());
}

// The first of the names that exists, or else the usual one.
fs::path rank_file(const fs::path& folder, std::initializer_list<std::string> subfolders) {
  for (const std::string& subfolder : subfolders) {
    for (const std::string_view name : kMegatronFiles) {
      if (fs::exists(folder / subfolder / name)) return folder / subfolder / name;
    }
  }
  return folder / *subfolders.begin() / kMegatronFiles[0];
}

struct Grid {
  int tensor = 1, stages = 1, expert = 1;

  std::string subfolder(int rank, int stage, int expert_rank = 0) const {
    return fmt::format("mp_rank_{:02}{}{}", rank, stages > 1 ? fmt::format("_{:03}", stage) : "",
                       expert > 1 ? fmt::format("_{:03}", expert_rank) : "");
  }
  std::string str() const {
    return fmt::format("TP {} x PP {}{}", tensor, stages,
                       expert > 1 ? fmt::format(" x EP {}", expert) : "");
  }
};

Grid grid_of(const TorchFile& first, const Location& location) {
  const PyValue& args = first.root()["args"];
  int found = 1;
  while (fs::exists(location.folder / Grid().subfolder(found, 0))) ++found;
  const Grid grid{int(stored_size(args, {"tensor_model_parallel_size", "model_parallel_size"},
                                  found, first.origin())),
                  int(stored_size(args, {"pipeline_model_parallel_size"}, 1, first.origin())),
                  int(stored_size(args, {"expert_model_parallel_size"}, 1, first.origin()))};
  if (args["num_experts"].count() && stored_size(args, {"expert_tensor_parallel_size"}, grid.tensor,
                                                 first.origin()) != grid.tensor) {
    not_loaded(
        "{} divides its experts among other tensor ranks than its other weights, which Megalith "
        "reads only from torch_dist; "
        "have Megatron save it with --ckpt-format torch_dist",
        first.origin());
  }
  if (!location.file.empty() && (grid.tensor > 1 || grid.stages > 1 || grid.expert > 1)) {
    not_loaded(
        "{} is one rank's part of a model at {}; give --load the folder that holds all "
        "the mp_rank_ folders",
        first.origin(), grid.str());
  }
  return grid;
}

// A file's state dict, or one for each of its virtual stages, of which `top` has as many.
std::vector<const PyValue*> models_in(const TorchFile& file, const PyValue& top) {
  if (!file.root()["model"].is_none()) return {&file.root()["model"]};
  std::vector<const PyValue*> models;
  for (int turn = 0; turn == 0 || !top[fmt::format("model{}", turn)].is_none(); ++turn) {
    if (turn == kMaxVirtualStages)
      damaged_file(file.origin(), fmt::format("has over {} virtual stages", kMaxVirtualStages));
    models.push_back(&file.root()[fmt::format("model{}", turn)]);
  }
  return models;
}

AdamState adam_in_files(const fs::path& folder, const std::vector<fs::path>& files, Grid grid,
                        const Architecture& architecture, const ParamTable& table) {
  if (grid.expert > 1)
    not_loaded("Megalith reads those of expert ranks only from torch_dist, which {} is not",
               folder.string());
  std::vector<MegatronAdam> read;  // By stage, then rank.
  for (const fs::path& path : files) {
    const TorchFile file(path);
    read.push_back(read_megatron_adam(file, models_in(file, file.root())));
    if (read.back().turns.size() != read[0].turns.size())
      damaged_file(file.origin(), "has other virtual stages than the first rank");
  }
  RankAdam adam(folder, grid.tensor);
  for (size_t turn = 0; turn < read[0].turns.size(); ++turn) {
    for (int stage = 0; stage < grid.stages; ++stage) {
      const int64_t first_layer = adam.layers();
      for (int rank = 0; rank < grid.tensor; ++rank) {
        for (const auto& [role, named] : read[stage * grid.tensor + rank].turns[turn])
          adam.add(role, rank, named, first_layer);
      }
    }
  }
  return adam.join(architecture, table, read[0].counters);
}

// A ChainedOptimizer is stored by number, and all its members have the same counters.
const PyValue& first_of_chain(const PyValue& saved) {
  if (saved.kind == PyValue::Kind::kList) return saved.item(0);
  const auto entries = saved.entries();
  return !entries.empty() && entries[0].first->count() ? *entries[0].second : saved;
}

}  // namespace

Source read_megatron(const Location& location) {
  const fs::path& folder = location.folder;
  const TorchFile first(location.file.empty() ? rank_file(folder, {"mp_rank_00", "mp_rank_00_000",
                                                                   "mp_rank_00_000_000"})
                                              : location.file);
  const PyValue& top = first.root();
  Architecture architecture = architecture_of(top, first.origin(), folder);
  if (const double version = top["checkpoint_version"].number().value_or(0); version < 2) {
    architecture.qkv = version == 1 ? RowOrder::kByChannel : RowOrder::kParts;
  }
  const Grid grid = grid_of(first, location);

  // Virtual stages are interleaved: the first of every pipeline rank, then the second of every one.
  std::map<std::pair<int, int>, std::vector<NamedLazyTensors>>
      parts;  // By turn and stage, then expert and tensor rank.
  std::vector<fs::path> files;
  const auto take = [&](const TorchFile& file, int stage) {
    files.emplace_back(file.origin());
    if (file.root()["iteration"].str() != top["iteration"].str()) {
      not_loaded("{} is from iteration {} and {} from {}; use the files of one checkpoint",
                 file.origin(), file.root()["iteration"].str(), first.origin(),
                 top["iteration"].str());
    }
    for (int turn = 0; const PyValue* model : models_in(file, top))
      parts[{turn++, stage}].push_back(megatron_weights_among(file.tensors(*model), file.origin()));
  };
  for (int stage = 0; stage < grid.stages; ++stage) {
    for (int expert = 0; expert < grid.expert; ++expert) {
      for (int rank = 0; rank < grid.tensor; ++rank) {
        stage + expert + rank == 0
            ? take(first, 0)
            : take(TorchFile(rank_file(folder, {grid.subfolder(rank, stage, expert)})), stage);
      }
    }
  }

  const int64_t experts = architecture.spec.first_experts().value_or(ExpertsSpec()).count;
  RankTensors tensors(location.file.empty() ? folder : location.file, grid.tensor);
  for (const auto& [place, ranks] : parts) {
    const int64_t first_layer = tensors.layers();
    for (int rank = 0; rank < std::ssize(ranks); ++rank)
      tensors.add(rank % grid.tensor, ranks[rank], first_layer,
                  rank / grid.tensor * (experts / grid.expert));
  }
  Source source{"Megatron, " + grid.str(), folder};
  read_run(top, source);
  source.adam = [folder, files, grid, architecture](const ParamTable& table) {
    return adam_in_files(folder, files, grid, architecture, table);
  };
  std::move(tensors).complete(source, architecture);
  return source;
}

Source read_torch_dist(const fs::path& folder) {
  if (!fs::exists(folder / ".metadata")) {
    not_loaded(
        "{} has no .metadata, so it is unfinished, or was copied without its hidden files, or is "
        "in Megatron's zarr format; copy all of it, or save it with --ckpt-format torch_dist",
        folder.string());
  }
  DistFolder files(folder);
  // What is not sharded lies in common.pt, or in later versions in a list of one among the shards.
  std::unique_ptr<TorchFile> common;
  for (const auto& [name, range] : files.objects()) {
    if (name.starts_with("common_state")) common = files.open(range);
  }
  if (!common) common = std::make_unique<TorchFile>(folder / "common.pt");
  const PyValue& root = common->root();
  const PyValue& top = root.kind == PyValue::Kind::kList ? root.item(0) : root;
  const Architecture architecture = architecture_of(top, common->origin(), folder);

  NamedLazyTensors weights;
  for (const auto& [name, tensor] : files.tensors()) {
    if (is_megatron_buffer(name) || contains(name, "optimizer.")) continue;
    unstack(files, name, tensor, folder, weights);
  }
  RankTensors tensors(folder, 1);
  tensors.add(0, weights);
  Source source{"Megatron torch_dist", folder};
  read_run(top, source);
  std::move(tensors).complete(source, architecture);
  const DistRun run{
      folder, architecture,
      int(stored_size(top["args"], {"tensor_model_parallel_size"}, 1, common->origin())),
      adam_counters(*common, first_of_chain(top["optimizer"]))};
  source.adam = [run, weights = source.weights](const ParamTable& table) {
    return read_dist_adam(run, table, weights(table));
  };
  return source;
}

}  // namespace megalith
