// Llama 1 to 3, and SmolLM 1 and 2.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_llama(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  read_attention_bias(keys, config.spec);
  read_mlp_bias(keys, config.spec);
}

Json write_llama(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  // transformers insists on this even when it is given a head size.
  if (spec.hidden_size % spec.heads().query != 0) refuse("the heads do not divide the hidden size");
  Json json = write_llama_like(spec, dropout);
  json["attention_bias"] = spec.blocks.at(0).attention.qkv_bias;
  json["mlp_bias"] = spec.blocks.at(0).mlp.bias;
  return json;
}

}  // namespace

Family llama_family() {
  return {.model_type = "llama",
          .architecture = "LlamaForCausalLM",
          .read = read_llama,
          .write = write_llama,
          .names = llama_tensor_names()};
}

}  // namespace megalith
