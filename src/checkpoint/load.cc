#include "checkpoint/load.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/hf/bitsandbytes.h"
#include "checkpoint/hf/matcher.h"
#include "checkpoint/hf/quantized.h"
#include "checkpoint/peft/adapter_base.h"
#include "checkpoint/peft/trainable_tokens.h"
#include "checkpoint/reshard/shard_loader.h"
#include "formats/other_formats.h"
#include "formats/safetensors.h"
#include "hub/symlinks.h"
#include "tokenizer/tokenizer.h"

namespace megalith {
namespace {

NamedLazyTensors weights_in(const fs::path& path) {
  return weights_among(TensorFiles(path).tensors(), path);
}

// DeepSeek's files have further layers, which predict the tokens after the next.
void drop_prediction_layers(StoredTensors& tensors, int64_t layer) {
  for (std::string prefix;
       prefix = fmt::format("model.layers.{}.", layer), tensors.contains(prefix + "eh_proj.weight");
       ++layer) {
    info("{}* is a multi-token prediction layer, which is left out, as in transformers", prefix);
    std::erase_if(tensors, [&](const auto& entry) { return entry.first.starts_with(prefix); });
  }
}

Source read_hugging_face(const Location& location, const std::string& name, HubFiles needs) {
  const fs::path& folder = location.folder;
  if (location.file.empty() && needs == HubFiles::kModel) refuse_other_weights_in(folder);
  if (!fs::exists(folder / "config.json")) {
    not_loaded(
        "--load {}: {} has no config.json and no checkpoint; name a Hugging Face model, or a "
        "folder that --save, Megatron, DeepSpeed or GPT-NeoX wrote",
        name, folder.string());
  }
  Source source{.folder = folder, .manifest = read_manifest(folder)};
  source.format = source.manifest ? "Megalith" : "Hugging Face";
  source.config = read_model_config(folder);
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
  if (source.config.is_tower && needs == HubFiles::kModel) {
    source.config.file_prefix =
        find_text_prefix(TensorFiles(location.file).tensors(), source.config);
    source.other_towers = [file = location.file, config = source.config] {
      StoredTensors all = TensorFiles(file).tensors();
      return split_off_other_towers(all, config, file);
    };
  }
  if (source.config.spec.four_bit && needs == HubFiles::kModel)
    find_skipped_matrices(TensorFiles(location.file).tensors(), source.config);
  source.weights = [file = location.file, config = source.config](const ParamTable& table) {
    StoredTensors tensors = TensorFiles(file).tensors();
    if (config.is_tower) split_off_other_towers(tensors, config, file);
    drop_prediction_layers(tensors, config.spec.layers());
    NamedLazyTensors named = take_four_bit_tensors(tensors, config, file);
    named.merge(take_quantized_tensors(tensors, config, file));
    named.merge(weights_among(tensors, file));
    return match_weights(std::move(named), file, config, table);
  };
  return source;
}

// `role_of(param)` says which of a parameter's tensors the values are loaded into.
template <typename RoleOf>
void load_parameters(const Weights& weights, const ParamStore& params, const RoleOf& role_of) {
  const auto bytes = [](const LazyTensor& values) {
    return values.shape().size() * size_of(values.type());
  };
  int64_t total = 0, done = 0;
  for (const LazyTensor& values : weights) total += bytes(values);
  Progress progress("loading", total, {.bytes = true});
  const TensorShardLoader loader(params);
  for (const Param param : params.table().all()) {
    if (weights[param.index].shape().rank() == 0 || params.table()[param].mapped) continue;
    loader(weights[param.index], param, role_of(param));
    progress.update(done += bytes(weights[param.index]));
  }
}

Source read_model(const Location& location, const std::string& name, HubFiles needs) {
  using enum Location::Format;
  Source source = location.format == kHuggingFace ? read_hugging_face(location, name, needs)
                  : location.format == kMegatron  ? read_megatron(location)
                  : location.format == kTorchDist ? read_torch_dist(location.folder)
                                                  : read_deepspeed(location.folder);
  if (location.format != kHuggingFace)
    info("format of {}: {}", location.folder.string(), source.format);
  // A hub name is pinned to its commit, since the owner may push other weights later.
  const std::string commit = location.folder.filename();
  source.config.base = !fs::exists(name) ? fs::path(name.substr(0, name.find('@')) + "@" + commit)
                       : fs::is_directory(name) ? fs::canonical(location.folder)
                                                : fs::absolute(name);
  return source;
}

// A whole model that lies in the same folder as an adapter.
std::optional<Location> model_in(const fs::path& folder) {
  std::optional<fs::path> file = TensorFiles::find(folder, "model");
  for (const char* name : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!file && fs::exists(folder / name)) file = folder / name;
  }
  if (!file || !fs::exists(folder / "config.json")) return std::nullopt;
  return Location{Location::Format::kHuggingFace, folder, *file};
}

Source read_base(const AdapterConfig& adapter, HubFiles needs) {
  try {
    Location location = locate_checkpoint(locate_model(adapter.base, needs));
    if (const auto own = model_in(location.folder);
        own && location.format == Location::Format::kAdapter)
      location = *own;
    if (location.format == Location::Format::kAdapter) refuse("it is an adapter too");
    return read_model(location, adapter.base, needs);
  } catch (const Error& error) {
    not_loaded(
        "the adapter's base does not load: {}. If it has moved, name it with --lora-base, or "
        "correct "
        "base_model_name_or_path in {}",
        error.what(), adapter.path.string());
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::string& name, HubFiles needs, const BaseModel& base_model) {
  const std::string& base = base_model.name;
  const Location location = locate_checkpoint(locate_model(name, needs));
  if (location.format == Location::Format::kAdapter) {
    std::optional<Manifest> own = read_manifest(location.folder);
    // The adapter is verified now, because its tensors decide its shape.
    if (own) verify_files(location.folder, *own, kAdapterStem, {});
    AdapterConfig adapter = read_adapter_config(location.folder);
    // As in transformers, a folder's own weights come before those that its adapter names.
    if (model_in(location.folder)) adapter.base = location.folder;
    if (!base.empty()) {
      adapter.base = base;
    } else if (own && !own->base_digest.empty() && adapter.base.starts_with('/')) {
      adapter.base = find_moved_base(adapter.base, location.folder, own->base_digest);
    }
    info("{} is a LoRA adapter on {}", location.folder.string(), adapter.base);
    const Source read = read_base(adapter, needs);
    source_ = read_adapter(adapter,
                           base_model.in_4bit || adapter.load_in_4bit ? in_four_bits(read) : read);
    if (own && base_model.in_4bit && !adapter.load_in_4bit && !read.config.spec.four_bit)
      warn_of(
          "odd-checkpoint",
          "{} was trained on a base that was not quantised, so --load-in-4bit changes its results",
          location.folder.string());
    source_.manifest = std::move(own);
    const std::string stored = manifest() ? manifest()->base_digest : "";
    const bool differs = !stored.empty() && needs == HubFiles::kModel && base_digest() != stored;
    if (differs && !base.empty()) {
      warn_of("odd-checkpoint",
              "--lora-base {} has other files than the adapter was trained on, and is taken for a "
              "converted copy of them",
              base);
    } else if (differs) {
      not_loaded(
          "{} was trained on other weights than {} holds now; restore them, or name them with "
          "--lora-base, which also accepts a copy in another format or type",
          location.folder.string(), adapter.base);
    }
    const std::string changes =
        manifest() ? changes_to_base(manifest()->base_settings, config().spec) : "";
    if (!changes.empty() && !base.empty()) {
      warn_of("odd-checkpoint", "--lora-base {} is taken with its own settings: {}", base, changes);
    } else if (!changes.empty()) {
      not_loaded(
          "{} was trained under other settings than {} has now: {}; restore its config, or name "
          "it with --lora-base to accept the change",
          location.folder.string(), adapter.base, changes);
    }
  } else {
    if (!base.empty()) info("no effect here: --lora-base ({} is no adapter)", name);
    source_ = read_model(location, name, needs);
    if (base_model.in_4bit) source_ = in_four_bits(std::move(source_));
  }
  if (const auto& four_bit = config().spec.four_bit) {
    info("the linear layers are in 4 bits: {}, {}", describe(four_bit->format),
         config().is_quantized_on_load ? "quantised as they load" : "as bitsandbytes saved them");
  }
  if (const auto& own = manifest(); own && own->context && !config().spec.learned_positions) {
    source_.config.spec.max_positions = *own->context;
    validate(config().spec, (folder() / kManifestName).string());
  }
  if (!config().without_effect.empty()) {
    info("no effect here, in config.json: {}", join(config().without_effect, ", "));
  }
}

std::string Checkpoint::base_digest() const {
  const std::string& named = config().base;
  return digest_of_weights(fs::is_regular_file(named) ? fs::path(named) : base_folder());
}

fs::path Checkpoint::tokenizer_folder() const {
  const bool own = source_.base_folder.empty() || fs::exists(folder() / "tokenizer.json") ||
                   fs::exists(folder() / "tokenizer.model") || fs::exists(folder() / "vocab.json");
  return own ? folder() : source_.base_folder;
}

fs::path Checkpoint::tokenizer_nearby() const {
  if (fs::exists(side_file("config.json"))) return tokenizer_folder();
  for (const fs::path& above : enclosing_folders(tokenizer_folder())) {
    if (holds_tokenizer(above)) return above;
  }
  return tokenizer_folder();
}

fs::path Checkpoint::side_file(const std::string& name) const {
  const bool own = source_.base_folder.empty() || fs::exists(folder() / name);
  return without_link_out((own ? folder() : source_.base_folder) / name);
}

Weights Checkpoint::weights(const ParamTable& table, Partition rank) const {
  if (source_.manifest && !is_verified_) verify_files(folder(), *source_.manifest, "model", rank);
  if (source_.base_manifest)
    verify_files(source_.base_folder, *source_.base_manifest, "model", rank);
  return unchecked_weights(table);
}

Weights Checkpoint::unchecked_weights(const ParamTable& table) const {
  const ParamTable own = table_of(config().spec);
  return carry_over(source_.weights(own), own, table);
}

void load_weights(const Weights& weights, const Model& model, uint32_t seed) {
  const ParamStore& params = model.params();
  load_parameters(weights, params, [&](Param param) { return params.source_role(param); });
  const ParamInitializer initializer(params);
  for (const Param param : params.table().all()) {
    if (weights[param.index].shape().rank() == 0) initializer.initialise(param, seed);
  }
}

void Checkpoint::load_weights(const Model& model, uint32_t seed) const {
  const ParamTable& table = model.params().table();
  Weights values = weights(table, model.mesh().all().place());
  start_trainable_tokens(config().spec.lora.tokens, model.spec().lora.tokens, table, values);
  megalith::load_weights(values, model, seed);
}

std::map<Role, Weights> Checkpoint::optimizer_state(const ModelSpec& spec, const ParamTable& table,
                                                    Partition rank) const {
  const auto path = TensorFiles::find(folder(), "optimizer");
  if (!path) {
    not_loaded(
        "{} has no optimizer state to resume from; give --load an earlier iter_ folder, or add "
        "--finetune to take only its weights",
        folder().string());
  }
  if (!is_verified_) verify_files(folder(), manifest().value(), "optimizer", rank);
  TensorMatcher matcher(weights_in(*path), *path, spec, table);
  std::map<Role, Weights> state;
  for (const auto& [role, prefix] : saved_state(table, matcher.has("master.tokens.weight"))) {
    state[role] = matcher.take({"megalith"}, fmt::format("{}.", prefix), /*with_buffers=*/false);
  }
  matcher.require_none_left();
  return state;
}

void Checkpoint::load_training_state(const Model& model) const {
  const std::map<Role, Weights> state =
      optimizer_state(model.spec(), model.params().table(), model.mesh().all().place());
  load_weights(model);
  for (const auto& entry : state) {
    load_parameters(entry.second, model.params(), [&](Param) { return entry.first; });
  }
}

Weights carry_over(const Weights& weights, const ParamTable& from, const ParamTable& to) {
  Weights carried;
  for (const Param param : to.all()) {
    const ParamSpec& wanted = to[param];
    Param old = from.find(wanted.name);
    if (!old && is_vocabulary(wanted.name)) old = from.find("tokens.weight");  // It was tied.
    LazyTensor& values = carried.emplace_back(old ? weights[old.index] : LazyTensor());
    if (const int64_t added = wanted.shape.rows() - values.shape().rows(); old && added > 0) {
      values = LazyTensor::stacked(std::array{values, values.mean_rows(added)});
    } else if (old && added < 0) {
      values = values.rows({0, wanted.shape.rows()});
    }
  }
  return carried;
}

ParamTable table_of(const ModelSpec& spec) {
  Workspace dry(Workspace::Notes::kNone);
  return Model(spec, {.positions = 1, .trainable = true}, dry).params().table();
}

}  // namespace megalith
