// Phi-3, 3.5 and 4: Llama with fused matrices, whose parts lie in our own order.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kPhi3Defaults = R"({
    "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5, "pad_token_id": 32000})";

void read_phi3(ConfigReader& keys, ModelConfig& config) {
  read_llama_layers(keys, config);
  ModelSpec& spec = config.spec;
  const RotarySpec rotary =
      read_rotary(keys,
                  {keys.real("rope_theta", 10000), keys.real("partial_rotary_factor", 1),
                   /*yarn_is_longrope=*/true},
                  spec.heads().size, spec.max_positions);
  for (LayerSpec& layer : spec.blocks) layer.attention.rotary = rotary;
  read_windows(
      keys, [](int64_t) { return true; }, spec);
  config.dropout.hidden = keys.probability("resid_pdrop", 0);
}

}  // namespace

Family phi3_family() {
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .defaults = kPhi3Defaults,
          .read = read_phi3,
          .names = llama_tensor_names().with(
              {{"attention.qkv", "self_attn.qkv_proj"}, {"mlp.up", "mlp.gate_up_proj"}})};
}

}  // namespace megalith
