#include "checkpoint/load.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/matcher.h"
#include "checkpoint/upload.h"
#include "formats/safetensors.h"

namespace megalith {
namespace {

NamedMosaics weights_in(const fs::path& path) {
  return weights_among(TensorFiles(path).tensors(), path);
}

Source read_hugging_face(const Location& location, const std::string& name, HubFiles needs) {
  const fs::path& folder = location.folder;
  if (!fs::exists(folder / "config.json")) {
    not_loaded(
        "--load {}: {} has no config.json and no checkpoint; name a Hugging Face model, or a "
        "folder that --save, Megatron, DeepSpeed or GPT-NeoX wrote",
        name, folder.string());
  }
  Source source{fs::exists(folder / kManifestName) ? "Megalith" : "Hugging Face", folder,
                read_model_config(folder)};
  if (location.file.empty() && needs == HubFiles::kModel) {
    not_loaded(
        "{} has no model.safetensors, pytorch_model.bin or index of shards; copy the weights "
        "there, or save them again with transformers' save_pretrained",
        folder.string());
  }
  if (TensorFiles::find(folder, "model") && fs::is_regular_file(folder / "latest")) {
    info("taking {}; for DeepSpeed's fp32 weights, name the global_step folder beside it",
         location.file.string());
  }
  source.weights = [file = location.file, config = source.config](const ParamTable& table) {
    return match_weights(weights_in(file), file, config.family, config.spec, table);
  };
  return source;
}

// `role_of(param)` says what the values are to each parameter.
template <typename RoleOf>
void upload(const Weights& weights, const ParamStore& params, const RoleOf& role_of) {
  const auto bytes = [](const Mosaic& values) {
    return values.shape().size() * size_of(values.type());
  };
  int64_t total = 0, done = 0;
  for (const Mosaic& values : weights) total += bytes(values);
  Progress progress("loading", total, {.bytes = true});
  const Upload upload(params);
  for (const Param param : params.table().all()) {
    upload(weights[param.index], param, role_of(param));
    progress.update(done += bytes(weights[param.index]));
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::string& name, HubFiles needs) {
  using enum Location::Format;
  const Location location = locate_checkpoint(locate_model(name, needs));
  if (location.format == kHuggingFace) {
    source_ = read_hugging_face(location, name, needs);
    manifest_ = read_manifest(folder());
  } else {
    source_ = location.format == kMegatron    ? read_megatron(location)
              : location.format == kTorchDist ? read_torch_dist(location.folder)
                                              : read_deepspeed(location.folder);
    info("format of {}: {}", location.folder.string(), format());
  }
  if (!config().without_effect.empty()) {
    info("no effect here, in config.json: {}", join(config().without_effect, ", "));
  }
}

Weights Checkpoint::weights(const ParamTable& table, Share rank) const {
  if (manifest_) verify_files(folder(), *manifest_, "model", rank);
  return source_.weights(table);
}

void Checkpoint::load_weights(const Model& model) const {
  const ParamStore& params = model.params();
  upload(weights(params.table(), model.mesh().all().place()), params,
         [&](Param param) { return params.source_role(param); });
}

void Checkpoint::load_training_state(const Model& model) const {
  const auto path = TensorFiles::find(folder(), "optimizer");
  if (!path) {
    not_loaded("{} has no optimizer state to resume from; add --finetune to take only its weights",
               folder().string());
  }
  verify_files(folder(), manifest_.value(), "optimizer", model.mesh().all().place());
  load_weights(model);
  Matcher matcher(weights_in(*path), *path, model.spec(), model.params().table());
  std::map<Role, Weights> state;
  for (const auto& [role, prefix] : kOptimizerTensors) {
    if (role == Role::kMaster && !matcher.has("master.tokens.weight")) continue;
    state[role] = matcher.take("megalith", fmt::format("{}.", prefix));
  }
  matcher.require_none_left();
  for (const auto& entry : state) {
    upload(entry.second, model.params(), [&](Param) { return entry.first; });
  }
}

ParamTable table_of(const ModelSpec& spec) {
  Workspace dry(Workspace::Notes::kNone);
  return Model(spec, {.positions = 1}, dry).params().table();
}

}  // namespace megalith
