// Qwen3.5 and 3.6: three layers in four are Gated DeltaNet, and the others gate their attention.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kQwen35Defaults = R"({
    "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
    "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
    "head_dim": 256, "max_position_embeddings": 32768})";

void read_qwen3_5(ConfigReader& keys, ModelConfig& config) {
  read_llama_layers(keys, config);
  ModelSpec& spec = config.spec;
  read_attention_bias(keys, spec);
  spec.final_norm.unit_offset = true;
  const RotarySpec rotary =
      read_rotary(keys, {keys.real("rope_theta", 10000), keys.real("partial_rotary_factor", 0.25)},
                  spec.heads().size, spec.max_positions);
  const DeltaNetSpec net{.key_heads = keys.size("linear_num_key_heads", 16),
                         .value_heads = keys.size("linear_num_value_heads", 32),
                         .key_size = keys.size("linear_key_head_dim", 128),
                         .value_size = keys.size("linear_value_head_dim", 128),
                         .taps = keys.size("linear_conv_kernel_dim", 4)};
  if (!keys.flag("attn_output_gate", true))
    keys.unsupported("attn_output_gate", "use a model with the gate");
  const std::vector<bool> is_linear = read_layer_types(
      keys, "linear_attention", spec.layers(), all_but_every(keys, "full_attention_interval", 4));
  for (size_t index = 0; LayerSpec & layer : spec.blocks) {
    layer.norm = spec.final_norm;
    if (is_linear[index++]) {
      layer.delta_net = net;
    } else {
      layer.attention.rotary = rotary;
      layer.attention.qk_norm = layer.attention.gated = true;
    }
  }
}

}  // namespace

Family qwen3_5_family() {
  return {.model_type = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .defaults = kQwen35Defaults,
          .read = read_qwen3_5,
          .names = llama_tensor_names().with(
              {{"delta_net.qkv", "linear_attn.in_proj_qkv"},
               {"delta_net.gate", "linear_attn.in_proj_z"},
               {"delta_net.beta", "linear_attn.in_proj_b"},
               {"delta_net.decay", "linear_attn.in_proj_a"},
               {"delta_net.convolution", "linear_attn.conv1d", Arrangement::kConvolution},
               {"delta_net.log_rate", "linear_attn.A_log"},
               {"delta_net.step_bias", "linear_attn.dt_bias"},
               {"delta_net.norm", "linear_attn.norm"},
               {"delta_net.out", "linear_attn.out_proj"}}),
          .towers = {{"qwen3_5", "", "{}", "model.", "model.language_model."},
                     {"qwen3_5_text", "", "{}", "model."}}};
}

}  // namespace megalith
