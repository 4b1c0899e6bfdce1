// Gemma 2: every other layer has a window, and both the scores and the logits have a soft cap.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kGemma2Defaults = R"({
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": true, "vocab_size": 256000, "num_hidden_layers": 26,
    "max_position_embeddings": 8192, "sliding_window": 4096, "final_logit_softcapping": 30,
    "attn_logit_softcapping": 50})";

void read_gemma2(ConfigReader& keys, ModelConfig& config) {
  read_gemma_layers(keys, config, /*unit_offset=*/true);
  ModelSpec& spec = config.spec;
  read_whole_head_rotary(keys, spec);
  read_windows(
      keys, [](int64_t layer) { return layer % 2 == 0; }, spec);
  for (LayerSpec& layer : spec.blocks) {
    layer.attention.set_scale(std::pow(keys.real("query_pre_attn_scalar", 256), -0.5));
    layer.attention.soft_cap = keys.real("attn_logit_softcapping", 0);
  }
}

}  // namespace

Family gemma2_family() {
  return {.model_type = "gemma2",
          .architecture = "Gemma2ForCausalLM",
          .defaults = kGemma2Defaults,
          .read = read_gemma2,
          .names = gemma_tensor_names()};
}

}  // namespace megalith
