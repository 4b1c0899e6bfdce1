// gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a window in every other
// layer.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_gpt_oss(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  read_attention_bias(keys, config.spec);
  read_windows(
      keys, [](int64_t layer) { return layer % 2 == 0; }, config.spec);
  ExpertsSpec experts = read_experts(keys, 128, 4);
  experts.hidden_size = keys.size("intermediate_size");
  experts.bias = true;
  experts.clamp = {float(keys.real("swiglu_limit", 7)), float(keys.real("swiglu_alpha", 1.702))};
  if (!experts.clamp) keys.unsupported("swiglu_limit", "use a limit above 0");
  for (LayerSpec& layer : config.spec.blocks) {
    use_experts(layer, experts);
    layer.attention.has_sinks = true;
  }
}

}  // namespace

Family gpt_oss_family() {
  constexpr Arrangement kTransposed = Arrangement::kTransposedExperts;
  return {.model_type = "gpt_oss",
          .architecture = "GptOssForCausalLM",
          .defaults = R"({"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
                          "num_hidden_layers": 36, "num_attention_heads": 64, "head_dim": 64,
                          "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
                          "max_position_embeddings": 131072, "attention_bias": true,
                          "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn",
                          "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})",
          .read = read_gpt_oss,
          .names = llama_tensor_names().with(
              {{"attention.sinks", "self_attn.sinks"},
               {"experts.router", "mlp.router"},
               {"experts.up.weight", "mlp.experts.gate_up_proj", kTransposed},
               {"experts.up.bias", "mlp.experts.gate_up_proj_bias", kTransposed},
               {"experts.down.weight", "mlp.experts.down_proj", kTransposed},
               {"experts.down.bias", "mlp.experts.down_proj_bias", kTransposed}})};
}

}  // namespace megalith
