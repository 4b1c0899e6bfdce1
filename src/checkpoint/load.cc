#include "checkpoint/load.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/upload.h"

namespace megalith {
namespace {

template <typename... Args>
[[noreturn]] void not_loaded(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(Status::kRefused, cause::kCheckpointNotLoaded, format,
              fmt::make_format_args(args...));
}

constexpr std::array kHeadNames{"lm_head.weight", "embed_out.weight"};

struct Match {
  const StoredTensor& stored;
  NamedTensor layout;
  Role role;
};

// Pairs our tensors with a file's, so that every fault is found before any byte is copied.
class Matcher {
 public:
  // `tied` is the parameter that the file may hold as the head, if any.
  Matcher(const fs::path& path, const Model& model, Param tied = {})
      : files_(path), model_(model), tied_(tied) {}

  bool has(const std::string& name) const { return files_.tensors().contains(name); }

  void want(NamedTensor layout, Role role) {
    const std::string path = files_.path().string();
    std::vector<std::string> others = other_spellings(layout.name);
    // Writers that drop the duplicates of a shared tensor may keep it under the head's name.
    if (layout.param == tied_) others.insert(others.end(), kHeadNames.begin(), kHeadNames.end());
    for (const std::string& other : others) {
      if (!has(layout.name) && has(other)) layout.name = other;
    }
    if (!has(layout.name)) {
      not_loaded("{} has no tensor {}; the weights are incomplete or belong to another config.json",
                 path, layout.name);
    }
    const StoredTensor& stored = files_.tensors().at(layout.name);
    const Shape shape = layout.shape(model_.params().table());
    if (const auto found = fmt::format("[{}]", fmt::join(stored.shape, ", "));
        found != shape.str()) {
      not_loaded(
          "{}: {} is {}, and config.json makes it {}; use the config that came with the weights",
          path, layout.name, found, shape.str());
    }
    if (!stored.type) {
      not_loaded("{}: {} has the type {}; use weights in F32, BF16 or F16", path, layout.name,
                 stored.type_name);
    }
    used_.insert(layout.name);
    matches_.push_back({stored, std::move(layout), role});
  }

  // A tied head that the file holds again is fine if it really is the same.
  void allow_copy_of_tied() {
    const auto match = std::ranges::find(matches_, tied_, [](auto& m) { return m.layout.param; });
    for (const std::string name : kHeadNames) {
      if (!has(name)) continue;
      if (files_.tensors().at(name).bytes != match->stored.bytes) {
        not_loaded(
            "{}: {} differs from the embedding that config.json ties it to; set "
            "\"tie_word_embeddings\" to false",
            files_.path().string(), name);
      }
      used_.insert(name);
    }
  }

  void upload() const {
    for (const auto& entry : files_.tensors()) {
      if (used_.contains(entry.first) || is_derived_buffer(entry.first)) continue;
      not_loaded(
          "{} holds {}, which the model in config.json has no place for; use the config "
          "that came with the weights",
          files_.path().string(), entry.first);
    }
    int64_t total = 0, done = 0;
    for (const Match& match : matches_) total += std::ssize(match.stored.bytes);
    Progress progress("loading", total, {.bytes = true});
    const Upload upload(model_.params());
    for (const Match& match : matches_) {
      upload(match.stored, match.layout, match.role);
      progress.update(done += std::ssize(match.stored.bytes));
    }
  }

 private:
  TensorFiles files_;
  const Model& model_;
  Param tied_;
  std::vector<Match> matches_;
  std::set<std::string> used_;
};

}  // namespace

Checkpoint::Checkpoint(const std::string& name, HubFiles needs)
    : folder_(locate_model(name, needs)) {
  if (!fs::is_directory(folder_)) {
    if (folder_.filename() != "config.json") weights_ = folder_;
    folder_ = fs::absolute(folder_).parent_path();
  } else if (!fs::exists(folder_ / "config.json")) {
    folder_ = latest_checkpoint(folder_).value_or(folder_);
  }
  const fs::path config = folder_ / "config.json";
  if (!fs::exists(config)) {
    not_loaded(
        "--load {}: {} has no config.json and no checkpoint; name a Hugging Face model, or a "
        "folder that --save wrote",
        name, folder_.string());
  }
  config_ = parse_model_config(read_file(config), config.string());
  // A chat model's end of turn is often listed only here.
  if (const fs::path path = folder_ / "generation_config.json"; fs::exists(path)) {
    for (const int32_t id : end_tokens_of(read_json(path))) config_.end_tokens.push_back(id);
  }
  manifest_ = read_manifest(folder_);
  if (weights_.empty()) weights_ = TensorFiles::find(folder_, "model").value_or("");
  if (weights_.empty() && needs == HubFiles::kModel) {
    not_loaded(
        "{} has no model.safetensors and no index of shards; copy the weights there, or save "
        "them again with transformers' save_pretrained",
        folder_.string());
  }
  if (!config_.without_effect.empty()) {
    info("no effect here, in config.json: {}", join(config_.without_effect, ", "));
  }
}

void Checkpoint::load_weights(const Model& model) const {
  if (manifest_) verify_files(folder_, *manifest_, "model", model.mesh().all().place());
  const ParamStore& params = model.params();
  const Param tied = model.spec().tied_head ? params.table().find("tokens.weight") : Param();
  Matcher matcher(weights_, model, tied);
  for (NamedTensor& tensor : name_tensors(config_.family, model.spec(), params.table())) {
    const Role role = params.source_role(tensor.param);
    matcher.want(std::move(tensor), role);
  }
  if (tied) matcher.allow_copy_of_tied();
  matcher.upload();
}

void Checkpoint::load_training_state(const Model& model) const {
  const auto path = TensorFiles::find(folder_, "optimizer");
  if (!path) {
    not_loaded("{} has no optimizer state to resume from; add --finetune to take only its weights",
               folder_.string());
  }
  verify_files(folder_, manifest_.value(), "optimizer", model.mesh().all().place());
  load_weights(model);
  Matcher matcher(*path, model);
  const bool has_masters = matcher.has("master.tokens.weight");
  for (const auto& [role, prefix] : kOptimizerTensors) {
    if (role == Role::kMaster && !has_masters) continue;
    for (NamedTensor& tensor : name_tensors("megalith", model.spec(), model.params().table())) {
      tensor.name = fmt::format("{}.{}", prefix, tensor.name);
      matcher.want(std::move(tensor), role);
    }
  }
  matcher.upload();
}

}  // namespace megalith
