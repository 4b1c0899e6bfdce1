// Ministral 3: Mistral with YaRN, whose queries grow with each original context length.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kMinistral3Defaults = R"({
    "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
    "rms_norm_eps": 1e-5, "pad_token_id": 11, "eos_token_id": 2,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0,
    "original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1}})";

void read_ministral3(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  ModelSpec& spec = config.spec;
  read_windows(
      keys, [](int64_t) { return true; }, spec);
  const Json settings = rope_settings(keys);
  const JsonObject rope(settings, keys.origin());
  const std::string original = "original_max_position_embeddings";
  const QueryScale scale{
      .beta = rope.get("llama_4_scaling_beta", 0.0),
      .period = std::max<int64_t>(1, keys.size(original, rope.get(original, spec.max_positions)))};
  for (LayerSpec& layer : spec.blocks)
    layer.attention.query_scale = scale.beta != 0 ? scale : QueryScale();
}

}  // namespace

Family ministral3_family() {
  return {.model_type = "ministral3",
          .architecture = "Ministral3ForCausalLM",
          .defaults = kMinistral3Defaults,
          .read = read_ministral3,
          .names = llama_tensor_names(),
          .towers = {{"mistral3", "ministral3"}, {"ministral3", "ministral3"}}};
}

}  // namespace megalith
