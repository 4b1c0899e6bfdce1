#include "checkpoint/peft/adapter_base.h"

#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/native/manifest.h"
#include "checkpoint/native/run_folder.h"

namespace megalith {
namespace {

// A folder may gain the same weights in a second format, so only the first that it has counts.
std::set<fs::path> weight_files(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  std::array<std::set<fs::path>, 3> by_format;
  for (auto entry = fs::recursive_directory_iterator(path); entry != decltype(entry)(); ++entry) {
    const std::string name = entry->path().filename(), ending = entry->path().extension();
    if (!name.starts_with("mp_rank_")) entry.disable_recursion_pending();
    if (!entry->is_regular_file() || name.starts_with("optimizer") || name.starts_with("adapter_"))
      continue;
    if (ending == ".safetensors") by_format[0].insert(*entry);
    if (ending == ".bin" && name.starts_with("pytorch_model")) by_format[1].insert(*entry);
    if (ending == ".pt" || ending == ".distcp") by_format[2].insert(*entry);
  }
  for (const std::set<fs::path>& files : by_format) {
    if (!files.empty()) return files;
  }
  return {};
}

std::map<std::string, std::string> settings_of_layer(const LayerSpec& layer) {
  const auto text = [](auto value) { return fmt::format("{}", value); };
  const auto digest = [](const std::vector<double>& values) {
    return values.empty() ? "none"
                          : FileDigest::of(fmt::format("{:.6g}", fmt::join(values, " "))).xxh3;
  };
  const AttentionSpec& attention = layer.attention;
  const RotarySpec rotary = attention.rotary.value_or(RotarySpec{.base = 0});
  const ActivationKind activation = layer.mlp.activation;
  const ExpertsSpec experts = layer.experts.value_or(ExpertsSpec());
  const LatentSpec latent = attention.latent.value_or(LatentSpec());
  return {
      {"norm", layer.norm.kind == NormKind::kRms ? "rms" : "layer"},
      {"norm_epsilon", text(layer.norm.epsilon)},
      {"query_heads", text(attention.heads.query)},
      {"key_value_heads", text(attention.heads.kv)},
      {"rotary_channels", text(rotary.channels)},
      {"rotary_base", text(rotary.base)},
      {"rotary_factor", text(rotary.factor)},
      {"rotary_original_positions", text(rotary.original_positions)},
      {"rotary_low_freq_factor", text(rotary.low_freq_factor)},
      {"rotary_high_freq_factor", text(rotary.high_freq_factor)},
      {"window", text(attention.window)},
      {"activation", activation == ActivationKind::kSwiglu    ? "swiglu"
                     : activation == ActivationKind::kGeluErf ? "gelu_erf"
                     : activation == ActivationKind::kGeglu   ? "geglu"
                                                              : "gelu_tanh"},
      {"parallel_residual", text(layer.parallel_residual)},
      {"rotary_scaling", text(rotary.magnitude) + "," + digest(rotary.divisors) + "," +
                             digest(rotary.short_divisors) + "," + text(rotary.short_positions)},
      {"query_scale", fmt::format("{},{},{}", attention.query_scale.factor,
                                  attention.query_scale.beta, attention.query_scale.period)},
      {"attention_soft_cap", text(attention.soft_cap)},
      {"kv_source", text(attention.kv_source.value_or(-1))},
      {"values_from_keys", text(attention.values_from_keys)},
      {"norm_unit_offset", text(layer.norm.unit_offset)},
      {"routing", layer.experts ? fmt::format("{},{},{}", experts.top_k, experts.scoring.is_sigmoid,
                                              experts.scoring.normalises)
                                : "none"},
      {"routing_groups", fmt::format("{},{},{}", experts.scoring.groups, experts.scoring.top_groups,
                                     experts.scoring.factor)},
      {"swiglu_limit", fmt::format("{},{}", experts.clamp.limit, experts.clamp.alpha)},
      {"latent_head", fmt::format("{},{},{}", latent.head.plain, latent.head.pairs_are_adjacent,
                                  latent.query_factor)},
      {"branch_scale", text(layer.branch_scale)},
      {"linear_key_heads", text(layer.delta_net.value_or(DeltaNetSpec()).key_heads)}};
}

}  // namespace

// A setting that differs between layers has a value for each.
std::map<std::string, std::string> settings_of_base(const ModelSpec& spec) {
  std::map<std::string, Values> by_layer;
  for (const LayerSpec& layer : spec.blocks) {
    for (const auto& [name, value] : settings_of_layer(layer)) by_layer[name].push_back(value);
  }
  std::map<std::string, std::string> settings{
      {"final_norm_epsilon", fmt::format("{}", spec.final_norm.epsilon)},
      {"embedding_scale", fmt::format("{}", spec.embedding_scale)},
      {"logit_scale", fmt::format("{}", spec.logit_scale)},
      {"logit_cap", fmt::format("{}", spec.logit_cap)},
      {"tied_head", fmt::format("{}", spec.tied_head)}};
  for (const auto& [name, values] : by_layer) {
    const bool all_alike = std::ranges::count(values, values[0]) == spec.layers();
    settings[name] = all_alike ? values[0] : join(values, " ");
  }
  return settings;
}

std::string changes_to_base(const std::map<std::string, std::string>& stored,
                            const ModelSpec& spec) {
  Values changes;
  for (const auto& [name, now] : settings_of_base(spec)) {
    if (const auto old = stored.find(name); old != stored.end() && old->second != now)
      changes.push_back(fmt::format("{} was {:.200} and is {:.200}", name, old->second, now));
  }
  return join(changes, ", ");
}

std::string digest_of_weights(const fs::path& path) {
  const std::set<fs::path> files = weight_files(path);
  Hasher hasher;
  for (const fs::path& file : files) hasher.add_spread(MappedFile(file).bytes());
  return files.empty() ? "" : hasher.digest().xxh3;
}

fs::path find_moved_base(const fs::path& base, const fs::path& adapter, const std::string& digest) {
  constexpr ptrdiff_t kMaxNames = 16;
  if (std::error_code unseen; fs::exists(base, unseen) && digest_of_weights(base) == digest)
    return base;
  std::vector<fs::path> tails;
  for (auto name = base.end(); --name != base.begin() && std::ssize(tails) < kMaxNames;)
    tails.push_back(tails.empty() ? *name : *name / tails.back());
  for (fs::path above = fs::canonical(adapter); above.has_relative_path();
       above = above.parent_path()) {
    for (const fs::path& tail : tails) {
      const fs::path place = above.parent_path() / tail;
      std::error_code unseen;
      if (fs::exists(place, unseen) && digest_of_weights(place) == digest) return place;
    }
  }
  return base;
}

fs::path base_marker(const fs::path& checkpoint) {
  return checkpoint.parent_path() / ("keep-" + checkpoint.filename().string());
}

void mark_as_base(const fs::path& checkpoint) {
  const fs::path folder = fs::weakly_canonical(checkpoint);
  if (!iteration_of(folder) || !fs::exists(folder / kManifestName)) return;
  try {
    FileWriter(base_marker(folder))
        .write("An adapter needs this checkpoint. Delete this file to let --keep-last prune it.\n");
  } catch (const Error& error) {
    warn_of("odd-checkpoint",
            "{} is this adapter's base, so keep a copy of it if its run may prune it: {}",
            folder.string(), error.what());
  }
}

}  // namespace megalith
