#include "checkpoint/hf/config_json.h"

#include "base/strings.h"
#include "checkpoint/hf/bitsandbytes.h"
#include "checkpoint/hf/quantized.h"
#include "hub/symlinks.h"
#include "io/whole_file.h"
#include "model/config/family.h"
#include "model/config/rope.h"

namespace megalith {
namespace {

const std::string kText = "text_config", kTied = "tie_word_embeddings",
                  kQuantization = "quantization_config";

bool is_four_bit(const Json& quantization) {
  return quantization.is_object() && quantization.value("load_in_4bit", Json()) == true &&
         quantization.value("quant_method", Json("bitsandbytes")) == "bitsandbytes";
}

// Finds unsupported values of the keys that transformers obeys in many families.
void find_other_maths(ConfigReader& keys) {
  for (const std::string key : {"add_cross_attention", "scale_attn_by_inverse_layer_idx",
                                "rope_interleaved", "is_encoder_decoder"}) {
    if (keys.flag(key, false)) keys.unsupported(key, "use a model without it");
  }
  if (!keys.flag("scale_attn_weights", true)) {
    keys.unsupported("scale_attn_weights", "use a model with scaled attention");
  }
  if (!keys.flag("is_causal", true)) keys.unsupported("is_causal", "use a causal model");
  const auto forbid = [&](const Values& names, std::string_view way_out) {
    for (const std::string& key : names) {
      if (keys.holds(key) && keys.use(key).at(key) != 0) keys.unsupported(key, way_out);
    }
  };
  forbid({"attention_chunk_size"}, "use a model without it");
  if (keys.holds(kQuantization) && !is_four_bit(keys.use(kQuantization).at(kQuantization)) &&
      !is_decoded_on_load(keys.use(kQuantization).at(kQuantization)))
    keys.unsupported(kQuantization, "load the original model, with --load-in-4bit if you like");
  forbid({"pruned_heads"}, "load the original model");
  // Only some families read these.
  const Values unused = keys.unused();
  const auto forbid_unused = [&](Values names, std::string_view way_out) {
    std::erase_if(names,
                  [&](const std::string& key) { return std::ranges::count(unused, key) == 0; });
    forbid(names, way_out);
  };
  if (keys.flag("enable_moe_block", true))
    forbid_unused({"num_experts", "num_local_experts", "n_routed_experts"},
                  "this family has no mixture of experts");
  forbid_unused({"kv_lora_rank"}, "this family has no latent attention");
  forbid_unused({"per_layer_config"}, "use a model without it");
}

struct Match {
  const Family* family;
  const TextTower* tower;
};

Match match_type(const JsonObject& config) {
  const std::string type = config.get<std::string>("model_type", "");
  const std::string text_type =
      config.has(kText) ? config.object(kText).get<std::string>("model_type", "mistral") : "";
  for (const Family& family : families()) {
    for (const TextTower& tower : family.towers) {
      if (tower.model_type == type && (tower.text_type.empty() || tower.text_type == text_type))
        return {&family, &tower};
    }
  }
  return {find_family(type), nullptr};
}

std::string known_types() {
  std::set<std::string> types;
  for (const Family& family : families()) {
    if (family.model_type != kOwnFamily) types.emplace(family.model_type);
    for (const TextTower& tower : family.towers) types.emplace(tower.model_type);
  }
  return join(Values(types.begin(), types.end()), ", ");
}

// The settings of the text model, with its class's defaults for those that are absent.
Json text_settings(const JsonObject& config) {
  const auto [family, tower] = match_type(config);
  Json text = family ? Json::parse(family->defaults) : Json::object();
  if (tower) text.update(Json::parse(tower->defaults));
  const bool is_nested = (tower || !family) && config.has(kText);
  // For these keys null is a value, and for the others it leaves the default.
  static const std::set<std::string> kNullable{"attn_logit_softcapping",
                                               "eos_token_id",
                                               "final_logit_softcapping",
                                               "num_key_value_heads",
                                               "pad_token_id",
                                               "per_layer_config",
                                               "q_lora_rank",
                                               "sliding_window"};
  for (const auto& [key, value] : (is_nested ? config.object(kText) : config).json().items()) {
    if (!value.is_null() || kNullable.contains(key)) text[key] = value;
  }
  if (config.has(kTied)) text[kTied] = config.at(kTied);  // The head belongs to the outer model.
  return text;
}

}  // namespace

std::vector<int32_t> end_tokens_of(const Json& config) {
  std::vector<int32_t> ids;
  const Json& holder =
      config.contains(kText) && !config.contains("eos_token_id") ? config[kText] : config;
  if (!holder.contains("eos_token_id")) return ids;
  for (const Json& id : holder["eos_token_id"]) {  // A lone number is a list of one.
    if (id.is_number_integer() && std::abs(id.get<double>()) <= INT32_MAX)
      ids.push_back(id.get<int32_t>());
  }
  return ids;
}

ModelConfig parse_model_config(std::string text, const std::string& origin) {
  const Json json = parse_json(text, origin), settings = text_settings({json, origin});
  const auto [family, tower] = match_type({json, origin});
  Values lacking;
  ConfigReader outer({json, origin}, lacking), keys({settings, origin}, lacking);
  ModelConfig config{.text = std::move(text), .is_tower = tower != nullptr};
  try {
    family ? family->read(keys, config)
           : outer.unsupported("model_type", "the types are " + known_types());
  } catch (const Error&) {
    if (lacking.empty()) throw;  // Otherwise it may only follow from what is lacking.
  }
  find_other_maths(keys);
  if (json.contains(kText)) find_other_maths(outer);
  if (!family || !lacking.empty()) refuse("{}: {}", origin, join(lacking, ". Also, "));
  validate(config.spec, origin);

  config.family = family->model_type;
  if (tower) config.file_prefix = config.module_prefix = tower->module_prefix;
  if (tower) config.second_prefix = tower->second_prefix;
  if (is_four_bit(json.value(kQuantization, Json()))) {
    if (config.spec.first_experts())
      refuse("{}: a mixture of experts cannot be in 4 bits; load the original model", origin);
    config.spec.four_bit =
        read_four_bit_config(JsonObject(json, origin).object(kQuantization), config);
  }
  config.end_tokens = end_tokens_of(json);
  if (config.end_tokens.empty()) config.end_tokens = end_tokens_of(settings);
  const Json& given = tower && json.contains(kText) ? json[kText] : json;
  for (const std::string& key : keys.unused()) {
    if (given.contains(key)) config.without_effect.push_back(key);
  }
  return config;
}

ModelConfig text_model_of(const ModelConfig& config) {
  if (!config.is_tower) return config;
  const Json json = parse_json(config.text, "config.json");
  Json text = text_settings({json, "config.json"});
  text.update({{"model_type", config.family},
               {"architectures", {find_family(config.family)->architecture}},
               {"eos_token_id", config.end_tokens}});
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!text.contains(key) || !text[key].is_object()) continue;
    if (text[key].value("type", Json()) == "mrope")
      text[key].update({{"type", "default"}, {"rope_type", "default"}});
  }
  ModelConfig alone = parse_model_config(dump_json(text, 2), "config.json");
  alone.file_prefix = "model.";
  return alone;
}

ModelConfig read_model_config(const fs::path& folder) {
  ModelConfig config = parse_model_config(read_bytes(without_link_out(folder / "config.json")),
                                          folder / "config.json");
  add_end_tokens(folder, config);
  return config;
}

void add_end_tokens(const fs::path& folder, ModelConfig& config) {
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path)) {
    for (const int32_t id : end_tokens_of(read_json(without_link_out(path))))
      config.end_tokens.push_back(id);
  }
}

// A family can express a spec if the config that it writes reads back as that spec. So only the
// readers need to know what each family supports.
ModelConfig make_model_config(const ModelSpec& spec, const DropoutProbabilities& dropout,
                              std::optional<int32_t> end_token) {
  for (const Family& family : families()) {
    if (!family.write) continue;
    try {
      Json json = family.write(spec, dropout);
      json.update({{"model_type", family.model_type},
                   {"architectures", {family.architecture}},
                   {"vocab_size", spec.vocab},
                   {"tie_word_embeddings", spec.tied_head},
                   {"bos_token_id", nullptr},
                   {"eos_token_id", end_token ? Json(*end_token) : Json()}});
      ModelConfig config = parse_model_config(dump_json(json, 2), std::string(family.model_type));
      if (config.spec == spec) return config;
    } catch (const Error&) {
      continue;  // Not this family's kind of model.
    }
  }
  if (spec.blocks[0].attention.latent) {
    refuse(
        "Megalith has latent attention only in models like DeepSeek-V3, and this one is not ({}). "
        "Those have SwiGLU, RMSNorm and any dense layers first. Their experts have a sigmoid "
        "router with expert bias, two choices for each chosen group, and a shared expert whose "
        "width is a multiple of theirs",
        describe(spec));
  }
  fail("internal error: no config.json expresses the model ({})", describe(spec));
}

std::string saved_config_text(const ModelConfig& config, DType type) {
  Json json = parse_json(config.text, "config.json");
  const ModelSpec& spec = config.spec;
  const Json before = text_settings({json, "config.json"});
  Json& text =
      config.is_tower && json.contains(kText) && json[kText].is_object() ? json[kText] : json;
  for (Json* level : {&json, &text}) {
    (*level)["dtype"] = (*level)["torch_dtype"] = type == DType::kF32    ? "float32"
                                                  : type == DType::kBF16 ? "bfloat16"
                                                                         : "float16";
    (*level)[kTied] = spec.tied_head;
    level->erase(kQuantization);  // We write no quantised weights.
  }
  if (!spec.learned_positions) {
    const int64_t positions =
        JsonObject(before, "config.json").get<int64_t>("max_position_embeddings", 2048);
    const std::string original = "original_max_position_embeddings";
    if (positions != spec.max_positions) {
      if (before.contains(original)) text[original] = before[original];
      pin_rope_settings(text, positions);
    }
    text["max_position_embeddings"] = spec.max_positions;
  }
  text["vocab_size"] = spec.vocab;
  if (spec.per_layer_size > 0) text["vocab_size_per_layer_input"] = spec.vocab;
  if (text.contains("num_nextn_predict_layers")) text["num_nextn_predict_layers"] = 0;
  // It names Python files that are not saved, and transformers has its own class for the family.
  json.erase("auto_map");
  return dump_json(json, 2) + "\n";
}

}  // namespace megalith
