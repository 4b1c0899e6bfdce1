// Reads DeepSpeed's global_step folders, from Megatron-DeepSpeed, GPT-NeoX or Hugging Face's
// Trainer. DeepSpeed's engine decides which files exist. The trainer decides the tensors' names and
// where the model's config is stored.
#include "base/strings.h"
#include "checkpoint/deepspeed/zero_shards.h"
#include "checkpoint/hf/matcher.h"
#include "checkpoint/megatron/args.h"
#include "config/flags/model.h"
#include "config/neox.h"

namespace megalith {
namespace {

// The pipeline engine writes a file for each item of the model and each tensor rank.
struct LayerFile {
  int item = 0, rank = 0;
  fs::path path;
};

std::vector<LayerFile> layer_files(const fs::path& folder) {
  std::vector<LayerFile> files;
  for (const std::string& name : names_in(folder)) {
    LayerFile file{.path = folder / name};
    if (name.ends_with("-model_states.pt") &&
        std::sscanf(name.c_str(), "layer_%5d-model_%5d", &file.item, &file.rank) > 0) {
      files.push_back(file);
    }
  }
  return files;
}

// The weights of one model-parallel rank: fp32 from ZeRO's shards, and the rest from its `module`.
ZeroWeights rank_weights(const fs::path& folder, int model_rank, const TorchFile& states) {
  ZeroWeights weights = read_zero_shards(folder, model_rank, states);
  StoredTensors module = states.tensors(states.root()["module"]);
  // ZeRO-3 leaves placeholders in `module`.
  std::erase_if(module,
                [](const auto& entry) { return entry.second.type && entry.second.bytes.empty(); });
  weights.tensors.merge(megatron_weights_among(module, states.origin()));
  return weights;
}

std::string describe_shards(const ZeroWeights& weights) {
  return weights.data_ranks ? fmt::format(", fp32 weights from {} ZeRO shards", weights.data_ranks)
                            : "";
}

// The pipeline engine names a tensor by its item, as in "5.mlp.linear1.weight". This renames the
// tensors to Megatron's names.
NamedLazyTensors name_items(const NamedLazyTensors& tensors, int64_t first_layer_item,
                            int64_t layers) {
  NamedLazyTensors named;
  for (const auto& [full, tensor] : tensors) {
    std::string name = full;
    if (name.starts_with("sequential.")) name.erase(0, name.find('.') + 1);
    if (name.starts_with("tied_modules.embed.")) name.replace(0, 18, "0");
    const auto item = parse_integer(name.substr(0, name.find('.')));
    const std::string key = name.substr(name.find('.') + 1);
    if (!item) {
      named[full] = tensor;
    } else if (*item < first_layer_item) {
      named["embedding." + key] = tensor;
    } else if (*item < first_layer_item + layers) {
      named[fmt::format("layers.{}.{}", *item - first_layer_item, key)] = tensor;
    } else if (key != "position_embeddings.weight") {  // A tied head repeats the whole embedding.
      named[key == "weight" || key == "bias" ? "final_norm." + key : key] = tensor;
    }
  }
  return named;
}

// A later stage holds a whole copy of the embedding for its tied head. It never trains the position
// embeddings in that copy, so they must not replace the first stage's.
NamedLazyTensors of_stage(NamedLazyTensors tensors, int stage) {
  std::erase_if(tensors, [&](const auto& entry) {
    return stage > 0 && entry.first.starts_with("tied_modules.embed.position_embeddings.");
  });
  return tensors;
}

Architecture neox_architecture(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::path& place : {folder / "configs", folder / ".." / "configs", folder}) {
    if (!files.empty()) break;
    for (const std::string& name : names_in(place)) {
      const std::string ending = lower_case(fs::path(name).extension().string());
      if ((ending == ".yml" || ending == ".yaml") && !fs::is_other(place / name))
        files.push_back(place / name);
    }
  }
  if (files.empty()) {
    not_loaded("GPT-NeoX keeps a model's shape in its YAML files; copy those of the run into {}",
               (folder / "configs").string());
  }
  const Settings settings = neox_model_settings(files);
  ModelFlags flags;
  FlagTable table;
  add_model_flags(table, flags);
  table.apply(settings);
  const auto dropout_p = [&](const std::string& flag) {
    return settings.contains(flag) ? real_value(flag, settings.at(flag).at(0), {0, 0.999}) : 0;
  };
  const ModelSpec spec = new_spec(flags, /*vocab=*/1, /*sequence_length=*/1);
  return {.spec = spec,
          .dropout = {dropout_p("--hidden-dropout"), dropout_p("--hidden-dropout"),
                      dropout_p("--attention-dropout")},
          .qkv = spec.heads().group() == 1 ? RowOrder::kByGroup : RowOrder::kParts,
          .mlp = RowOrder::kPartsReversed,
          .summed_biases = spec.blocks[0].parallel_residual};
}

Source read_megatron_kin(const fs::path& folder, const TorchFile& first, bool neox) {
  const PyValue& top = first.root();
  Architecture architecture =
      neox ? neox_architecture(folder) : megatron_architecture(top, first.origin());
  ModelSpec& spec = architecture.spec;
  const std::vector<LayerFile> files = layer_files(folder);
  int found = 1;
  for (const LayerFile& file : files) found = std::max(found, file.rank + 1);
  const int ranks = int(stored_size(
      top["args"], {"tensor_model_parallel_size", "model_parallel_size"}, found, first.origin()));
  // BigScience's fork has one more plain function before the layers, which writes no file.
  const auto has_item = [&](int64_t item) {
    return std::ranges::count(files, item, &LayerFile::item) > 0;
  };
  const int64_t first_layer_item = !neox && !has_item(2) && has_item(spec.layers() + 4) ? 3 : 2;

  RankTensors tensors(folder, ranks);
  for (const LayerFile& file : files) {
    const TorchFile layer(file.path);
    NamedLazyTensors items;
    for (auto& [key, tensor] :
         megatron_weights_among(layer.tensors(layer.root()), layer.origin())) {
      items[fmt::format("{}.{}", file.item, key)] = std::move(tensor);
    }
    if (file.rank < 0 || file.rank >= ranks) {
      not_loaded("{} is from a run with more than {} tensor ranks; move it away", layer.origin(),
                 ranks);
    }
    tensors.add(file.rank, name_items(items, first_layer_item, spec.layers()));
  }
  const ZeroWeights weights = rank_weights(folder, 0, first);
  tensors.add(0, name_items(weights.tensors, first_layer_item, spec.layers()));
  for (int rank = 1; fs::exists(model_states_file(folder, rank)); ++rank) {
    const ZeroWeights more = rank_weights(folder, rank, TorchFile(model_states_file(folder, rank)));
    tensors.add(rank % ranks,
                name_items(of_stage(more.tensors, rank / ranks), first_layer_item, spec.layers()));
  }

  // The rule for a gated MLP's width, and its biases, changed between GPT-NeoX's versions.
  for (LayerSpec& layer : spec.blocks) {
    if (!neox || !layer.mlp.gated()) continue;
    layer.mlp.hidden_size =
        std::min<int64_t>(tensors.piece_shape("blocks.0.mlp.down.weight").columns(), 1 << 24) *
        ranks;
    layer.mlp.bias = tensors.has("blocks.0.mlp.down.bias");
  }
  Source source{fmt::format("{}, TP {}{}", neox ? "GPT-NeoX" : "Megatron-DeepSpeed", ranks,
                            describe_shards(weights)),
                folder};
  read_run(top, source);
  source.adam = [folder, ranks, first_layer_item, architecture](const ParamTable& table) {
    RankAdam adam(folder, ranks);
    AdamCounters counters;
    for (int rank = 0; fs::exists(model_states_file(folder, rank)); ++rank) {
      const RankMoments moments =
          read_deepspeed_moments(folder, rank, TorchFile(model_states_file(folder, rank)));
      if (rank == 0) counters = moments.counters;
      for (const auto& [role, named] : moments.tensors) {
        adam.add(role, rank % ranks,
                 name_items(of_stage(named, rank / ranks), first_layer_item,
                            architecture.spec.layers()));
      }
    }
    return adam.join(architecture, table, counters);
  };
  std::move(tensors).complete(source, architecture);
  return source;
}

Source read_trainers(const fs::path& folder, const TorchFile& first) {
  const fs::path model =
      fs::exists(folder / "config.json") ? folder : fs::canonical(folder).parent_path();
  if (!fs::exists(model / "config.json")) {
    not_loaded(
        "{} does not store the model's shape; put the model's Hugging Face config.json in {}",
        folder.string(), model.string());
  }
  ZeroWeights weights = rank_weights(folder, 0, first);
  Source source{"DeepSpeed" + describe_shards(weights), model, read_model_config(model)};
  read_run(first.root(), source);
  source.weights = [tensors = std::move(weights.tensors), config = source.config,
                    folder](const ParamTable& table) {
    return match_weights(tensors, folder, config, table);
  };
  source.adam = [config = source.config, folder](const ParamTable& table) {
    RankMoments moments =
        read_deepspeed_moments(folder, 0, TorchFile(model_states_file(folder, 0)));
    const auto matched = [&](Role role) {
      return match_weights(moments.tensors[role], "the optimizer's state in " + folder.string(),
                           config, table, /*with_buffers=*/false);
    };
    return AdamState{matched(Role::kExpAvg),
                     matched(Role::kExpAvgSq),
                     {},
                     moments.counters.steps,
                     moments.counters.loss_scale};
  };
  return source;
}

}  // namespace

Source read_deepspeed(const fs::path& folder) {
  const TorchFile first(model_states_file(folder, 0));
  const PyValue& args = first.root()["args"];
  const bool has_shape = !args["num_attention_heads"].is_none();
  if (!has_shape && layer_files(folder).empty()) return read_trainers(folder, first);
  return read_megatron_kin(folder, first, /*neox=*/args.kind != PyValue::Kind::kObject);
}

}  // namespace megalith
