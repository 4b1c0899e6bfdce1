// Gemma 3: five layers in six have a window and their own rotary base. Query and key heads have a
// norm.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kGemma3Defaults = R"({
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": true, "vocab_size": 262208, "num_hidden_layers": 26,
    "max_position_embeddings": 131072, "sliding_window": 4096})";

void read_gemma3(ConfigReader& keys, ModelConfig& config) {
  read_gemma_layers(keys, config, /*unit_offset=*/true);
  ModelSpec& spec = config.spec;
  if (config.is_tower) spec.logit_cap = 0;  // The multimodal class in transformers has none.
  keys.use("_sliding_window_pattern");      // transformers writes this copy, and does not read it.
  read_windows(keys, all_but_every(keys, "sliding_window_pattern", 6), spec);
  read_rotary_by_layer_type(keys, keys.real("rope_theta", 1e6),
                            keys.real("rope_local_base_freq", 1e4), spec);
  for (LayerSpec& layer : spec.blocks) {
    layer.attention.qk_norm = true;
    layer.attention.set_scale(std::pow(keys.real("query_pre_attn_scalar", 256), -0.5));
  }
}

}  // namespace

Family gemma3_family() {
  return {.model_type = "gemma3_text",
          .architecture = "Gemma3ForCausalLM",
          .defaults = kGemma3Defaults,
          .read = read_gemma3,
          .names = gemma_tensor_names(),
          .towers = {{"gemma3"}}};
}

}  // namespace megalith
