// Qwen3.5-MoE: Qwen3.5 with routed experts and a gated shared one in place of each MLP.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_qwen3_5_moe(ConfigReader& keys, ModelConfig& config) {
  qwen3_5_family().read(keys, config);
  ExpertsSpec experts = read_experts(keys, 256, 8);
  experts.hidden_size = keys.size("moe_intermediate_size", 512);
  experts.gates_shared = true;
  const int64_t shared_size = keys.size("shared_expert_intermediate_size", 512);
  if (shared_size < 1) keys.unsupported("shared_expert_intermediate_size", "use 1 or more");
  for (LayerSpec& layer : config.spec.blocks) use_experts(layer, experts, shared_size);
}

}  // namespace

Family qwen3_5_moe_family() {
  return {.model_type = "qwen3_5_moe_text",
          .architecture = "Qwen3_5MoeForCausalLM",
          .defaults = R"({"vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 0,
                          "num_hidden_layers": 40, "num_attention_heads": 16, "head_dim": 256,
                          "num_key_value_heads": 2, "max_position_embeddings": 32768})",
          .read = read_qwen3_5_moe,
          .names = qwen3_5_family()
                       .names.with(qwen_expert_names())
                       .with({{"shared.gate", "mlp.shared_expert.gate_proj"},
                              {"shared.value", "mlp.shared_expert.up_proj"},
                              {"shared.down", "mlp.shared_expert.down_proj"},
                              {"shared_gate", "mlp.shared_expert_gate"}}),
          .towers = {{"qwen3_5_moe", "", "{}", "model.", "model.language_model."},
                     {"qwen3_5_moe_text", "", "{}", "model."}}};
}

}  // namespace megalith
