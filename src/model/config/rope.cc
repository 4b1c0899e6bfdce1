#include "model/config/rope.h"

#include <limits>

namespace megalith {
namespace {

const std::string kOriginal = "original_max_position_embeddings";

std::string type_of(const JsonObject& rope) {
  return rope.get("rope_type", rope.get<std::string>("type", "default"));
}

std::string settings_key(ConfigReader& keys) {
  return keys.holds("rope_scaling") ? "rope_scaling" : "rope_parameters";
}

// YaRN divides the low frequencies by the factor and keeps the high ones, with a ramp between them.
void scale_by_yarn(const JsonObject& rope, double factor, int64_t original, RotarySpec& rotary) {
  const auto channels = double(rotary.channels);
  const auto pair_that_makes = [&](double turns) {
    return channels * std::log(double(original) / (2 * M_PI * turns)) / (2 * std::log(rotary.base));
  };
  double low = pair_that_makes(rope.get("beta_fast", 32.0)),
         high = pair_that_makes(rope.get("beta_slow", 1.0));
  if (rope.get("truncate", true)) std::tie(low, high) = std::pair(std::floor(low), std::ceil(high));
  std::tie(low, high) = std::pair(std::max(low, 0.), std::min(high, channels - 1));
  for (int64_t pair = 0; pair < rotary.channels / 2; ++pair) {
    const double ramp =
        std::clamp((double(pair) - low) / (high == low ? 0.001 : high - low), 0., 1.);
    rotary.divisors.push_back(1 / (1 - ramp + ramp / factor));
  }
  if (rope.get("beta_fast", 32.0) == 32 && rope.get("beta_slow", 1.0) == 1)
    rotary.yarn = {factor, original, rope.get("truncate", true)};
  const auto gain = [&](double weight) {
    return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
  };
  const double weight = rope.get("mscale", 0.0), all = rope.get("mscale_all_dim", 0.0);
  rotary.magnitude =
      rope.get("attention_factor", weight != 0 && all != 0 ? gain(weight) / gain(all) : gain(1));
}

void scale_by_longrope(const JsonObject& rope, double factor, int64_t original,
                       RotarySpec& rotary) {
  const auto divisors = [&](const std::string& key) {
    const Json& list = rope.array(key);
    if (std::ssize(list) != rotary.channels / 2 || !std::ranges::all_of(list, &Json::is_number))
      refuse("{}: \"{}\" must list {} numbers, one for each pair of rotary channels", rope.origin(),
             key, rotary.channels / 2);
    return list.get<std::vector<double>>();
  };
  rotary.divisors = divisors("long_factor");
  rotary.short_divisors = divisors("short_factor");
  rotary.short_positions = original;
  rotary.magnitude = rope.get(
      "attention_factor", factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original)) : 1);
}

// `key` is where `settings` came from.
RotarySpec rotary_from(ConfigReader& keys, const std::string& key, const Json& settings,
                       const RopeDefaults& fallback, int64_t head_size, int64_t max_positions) {
  const JsonObject rope(settings, fmt::format("{}: \"{}\"", keys.origin(), key));
  head_size = std::clamp<int64_t>(head_size, 0, 1 << 11);  // validate() refuses such sizes.
  const auto channels = int64_t(std::clamp(
      double(head_size) * rope.get("partial_rotary_factor", fallback.fraction), -1e4, 1e4));
  RotarySpec rotary{.channels = channels, .base = rope.get("rope_theta", fallback.base)};
  std::string type = type_of(rope);
  if (fallback.yarn_is_longrope && (type == "su" || type == "yarn")) type = "longrope";

  if (type == "default" || type == "mrope") return rotary;  // On text, all of mrope's axes agree.
  if (type == "linear") {
    rotary.factor = rope.get<double>("factor");
  } else if (type == "proportional") {
    // The pairs and their frequencies are those of whole heads, but the last pairs do not turn.
    rotary.channels = head_size;
    rotary.factor = rope.get("factor", 1.0);
    for (int64_t pair = 0; pair < head_size / 2; ++pair)
      rotary.divisors.push_back(pair < channels / 2 ? 1 : std::numeric_limits<double>::infinity());
  } else if (type == "llama3" || type == "yarn" || type == "longrope") {
    // Unlike the other settings, this one is looked up at the config's top level first.
    const int64_t original = keys.size(kOriginal, rope.get(kOriginal, max_positions));
    const double factor = type == "llama3"
                              ? rope.get<double>("factor")
                              : rope.get("factor", double(max_positions) / double(original));
    if (original < 1) {
      keys.unsupported(key, "its original_max_position_embeddings must be positive");
    } else if (type == "llama3") {
      rotary = {channels,
                rotary.base,
                factor,
                original,
                rope.get<double>("low_freq_factor"),
                rope.get<double>("high_freq_factor")};
    } else {
      (type == "yarn" ? scale_by_yarn : scale_by_longrope)(rope, factor, original, rotary);
    }
  } else {
    keys.unsupported(
        key, "the rotary types are default, linear, llama3, yarn, longrope and proportional");
  }
  return rotary;
}

}  // namespace

Json rope_settings(ConfigReader& keys) {
  const std::string key = settings_key(keys);
  return keys.holds(key) ? keys.use(key).object(key).json() : Json::object();
}

RotarySpec read_rotary(ConfigReader& keys, const RopeDefaults& fallback, int64_t head_size,
                       int64_t max_positions) {
  const Json settings = rope_settings(keys);
  if (std::ranges::any_of(settings, &Json::is_object))
    keys.unsupported(settings_key(keys), "this family has one rotary setting for all layers");
  return rotary_from(keys, settings_key(keys), settings, fallback, head_size, max_positions);
}

void read_rotary_by_layer_type(ConfigReader& keys, double full_base, double sliding_base,
                               ModelSpec& spec) {
  const std::string key = "rope_parameters";
  const Json all = keys.holds(key) ? keys.use(key).object(key).json() : Json::object();
  if (all.contains("rope_theta") || all.contains("rope_type"))
    keys.unsupported(key, "give the settings under full_attention and sliding_attention");
  const JsonObject by_type(all, keys.origin());
  for (LayerSpec& layer : spec.blocks) {
    AttentionSpec& attention = layer.attention;
    const bool slides = attention.window > 0, is_scaled = !slides && keys.holds("rope_scaling");
    const std::string type = slides ? "sliding_attention" : "full_attention";
    Json settings = by_type.has(type) ? by_type.object(type).json() : Json::object();
    if (is_scaled) settings.update(rope_settings(keys));
    attention.rotary =
        rotary_from(keys, is_scaled ? "rope_scaling" : key, settings,
                    {slides ? sliding_base : full_base}, attention.heads.size, spec.max_positions);
    if (attention.rotary->short_positions > 0)
      keys.unsupported(key, "LongRoPE must apply to all layers");
    if (attention.rotary->channels == attention.heads.size) continue;
    keys.unsupported(key, "this family turns whole heads");
  }
}

Json write_rope_scaling(const RotarySpec& rotary) {
  if (rotary.original_positions > 0) {
    return {{"rope_type", "llama3"},
            {"factor", rotary.factor},
            {kOriginal, rotary.original_positions},
            {"low_freq_factor", rotary.low_freq_factor},
            {"high_freq_factor", rotary.high_freq_factor}};
  }
  return rotary.factor == 1 ? Json() : Json{{"rope_type", "linear"}, {"factor", rotary.factor}};
}

double latent_query_factor(const Json& settings, const std::string& origin) {
  const JsonObject rope(settings, origin);
  const double factor = rope.get("factor", 1.0);
  if (type_of(rope) == "default") return 1;
  if (!rope.has("factor") && rope.get("mscale_all_dim", 0.0) != 0)
    refuse("{} has an mscale_all_dim, and no \"factor\" for it to follow; add that", origin);
  if (factor <= 1) return 1;
  return std::pow(1 + 0.1 * rope.get("mscale_all_dim", 0.0) * std::log(factor), 2);
}

Json write_latent_yarn(const AttentionSpec& attention) {
  const RotarySpec& rotary = attention.rotary.value();
  if (!rotary.yarn || rotary.yarn->factor <= 1) return {};
  const double of_all = std::sqrt(attention.latent.value().query_factor);
  // A config gives a few decimals, which this finds again.
  const auto weight_of = [&](double gain) {
    return std::round(1e7 * (gain - 1) / std::log(rotary.yarn->factor)) / 1e6;
  };
  return {{"rope_type", "yarn"},
          {"factor", rotary.yarn->factor},
          {kOriginal, rotary.yarn->original_positions},
          {"mscale", weight_of(rotary.magnitude * of_all)},
          {"mscale_all_dim", weight_of(of_all)}};
}

double rotary_fraction(const ModelSpec& spec) {
  const int64_t channels = spec.first_rotary().value_or(RotarySpec()).channels;
  const auto size = double(spec.heads().size);
  const double fraction = double(channels) / size;
  return int64_t(size * fraction) == channels ? fraction : fraction + 1e-9;
}

void pin_rope_settings(Json& config, int64_t max_positions) {
  const std::string origin = "config.json";
  const auto pin = [&](Json& settings) {
    if (!settings.is_object()) return;
    const JsonObject rope(settings, origin);
    if (!std::set<std::string>{"llama3", "yarn", "longrope", "su"}.contains(type_of(rope))) return;
    const int64_t original =
        JsonObject(config, origin).get(kOriginal, rope.get(kOriginal, max_positions));
    settings.update({{kOriginal, original},
                     {"factor", rope.get("factor", double(max_positions) / double(original))}});
  };
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!config.contains(key) || !config[key].is_object()) continue;
    pin(config[key]);
    for (Json& of_layer_type : config[key]) pin(of_layer_type);
  }
}

}  // namespace megalith
