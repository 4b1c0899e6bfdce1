// Qwen3-MoE: Qwen3 with a mixture of experts in some layers or in all.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_qwen3_moe(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  read_attention_bias(keys, config.spec);
  ExpertsSpec experts = read_experts(keys, 128, 8);
  experts.hidden_size = keys.size("moe_intermediate_size", 768);
  experts.scoring.normalises = keys.flag("norm_topk_prob", false);
  const auto is_between = all_but_every(keys, "decoder_sparse_step", 1);
  const std::vector<bool> is_dense = read_dense_layers(keys, config.spec.layers());
  const int64_t window = read_window(keys);
  const bool slides = keys.flag("use_sliding_window", false);
  for (int64_t index = 0; LayerSpec & layer : config.spec.blocks) {
    layer.attention.qk_norm = true;
    layer.attention.window = slides ? window : 0;
    if (!is_between(index) && !is_dense[index]) use_experts(layer, experts);
    ++index;
  }
}

Json write_qwen3_moe(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  const ExpertsSpec experts = spec.first_experts().value_or(ExpertsSpec());
  Json json = write_llama_like(spec, dropout);
  write_windows(spec, /*with_layer_types=*/false, json);
  json.update({{"attention_bias", spec.blocks.at(0).attention.qkv_bias},
               {"use_sliding_window", spec.widest_window() > 0},
               {"intermediate_size", experts.hidden_size},
               {"moe_intermediate_size", experts.hidden_size},
               {"num_experts", experts.count},
               {"num_experts_per_tok", experts.top_k},
               {"norm_topk_prob", experts.scoring.normalises}});
  write_dense_layers(spec, json);
  return json;
}

}  // namespace

Family qwen3_moe_family() {
  return {.model_type = "qwen3_moe",
          .architecture = "Qwen3MoeForCausalLM",
          .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                          "intermediate_size": 6144, "sliding_window": 4096})",
          .read = read_qwen3_moe,
          .write = write_qwen3_moe,
          .names = llama_tensor_names().with(qwen_expert_names())};
}

}  // namespace megalith
