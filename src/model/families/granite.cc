// Granite: Llama with four constant factors.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_granite(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  ModelSpec& spec = config.spec;
  read_attention_bias(keys, spec);
  read_mlp_bias(keys, spec);
  spec.embedding_scale = keys.real("embedding_multiplier", 1);
  spec.logit_scale = 1 / keys.real("logits_scaling", 1);
  for (LayerSpec& layer : spec.blocks) {
    layer.branch_scale = keys.real("residual_multiplier", 1);
    layer.attention.set_scale(keys.real("attention_multiplier", 1));
  }
}

}  // namespace

Family granite_family() {
  return {.model_type = "granite",
          .architecture = "GraniteForCausalLM",
          .read = read_granite,
          .names = llama_tensor_names()};
}

}  // namespace megalith
