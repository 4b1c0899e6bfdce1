// Qwen3, and the text of Qwen3-VL: Llama with a norm on each query and key head.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_qwen3(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  read_attention_bias(keys, config.spec);
  for (LayerSpec& layer : config.spec.blocks) layer.attention.qk_norm = true;
  read_qwen_windows(keys, config.spec);
}

Json write_qwen3(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  Json json = write_llama_like(spec, dropout);
  json["attention_bias"] = spec.blocks.at(0).attention.qkv_bias;
  write_qwen_windows(spec, json);
  return json;
}

}  // namespace

Family qwen3_family() {
  return {
      .model_type = "qwen3",
      .architecture = "Qwen3ForCausalLM",
      .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                          "head_dim": 128, "sliding_window": 4096})",
      .read = read_qwen3,
      .write = write_qwen3,
      .names = llama_tensor_names(),
      .towers = {{"qwen3_vl", "", R"({"max_position_embeddings": 128000, "rope_theta": 5e5})"}}};
}

}  // namespace megalith
