// Mixtral: Mistral with a mixture of experts in place of each MLP.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_mixtral(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  ExpertsSpec experts = read_experts(keys, 8, 2);
  experts.hidden_size = keys.size("intermediate_size");
  if (keys.real("router_jitter_noise", 0) != 0) keys.unsupported("router_jitter_noise", "use 0");
  const int64_t window = read_window(keys);
  for (LayerSpec& layer : config.spec.blocks) {
    use_experts(layer, experts);
    layer.attention.window = window;
  }
}

Json write_mixtral(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  const ExpertsSpec experts = spec.first_experts().value_or(ExpertsSpec());
  Json json = write_llama_like(spec, dropout);
  write_windows(spec, /*with_layer_types=*/false, json);
  json.update({{"intermediate_size", experts.hidden_size},
               {"num_local_experts", experts.count},
               {"num_experts_per_tok", experts.top_k}});
  return json;
}

}  // namespace

Family mixtral_family() {
  constexpr Arrangement kEach = Arrangement::kEachExpert;
  return {.model_type = "mixtral",
          .architecture = "MixtralForCausalLM",
          .defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                          "rms_norm_eps": 1e-5, "rope_theta": 1e6})",
          .read = read_mixtral,
          .write = write_mixtral,
          .names = llama_tensor_names().with(
              {{"experts.router", "block_sparse_moe.gate"},
               {"experts.gate", "block_sparse_moe.experts.{}.w1", kEach},
               {"experts.value", "block_sparse_moe.experts.{}.w3", kEach},
               {"experts.down", "block_sparse_moe.experts.{}.w2", kEach}})};
}

}  // namespace megalith
