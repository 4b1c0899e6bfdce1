// Granite with a mixture of experts in place of each MLP.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_granite_moe(ConfigReader& keys, ModelConfig& config) {
  granite_family().read(keys, config);
  ExpertsSpec experts = read_experts(keys, 8, 2);
  experts.hidden_size = keys.size("intermediate_size");
  for (LayerSpec& layer : config.spec.blocks) use_experts(layer, experts);
}

}  // namespace

Family granite_moe_family() {
  return {.model_type = "granitemoe",
          .architecture = "GraniteMoeForCausalLM",
          .read = read_granite_moe,
          .names = llama_tensor_names().with(
              {{"experts", "block_sparse_moe.experts"},
               {"experts.router", "block_sparse_moe.router.layer"},
               {"experts.up", "block_sparse_moe.input_linear", Arrangement::kAllExperts},
               {"experts.down", "block_sparse_moe.output_linear", Arrangement::kAllExperts}})};
}

}  // namespace megalith
