// Qwen2 and 2.5, and the text of their VL models: Llama with biases on Q, K and V.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_qwen2(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  for (LayerSpec& layer : config.spec.blocks) layer.attention.qkv_bias = true;
  read_qwen_windows(keys, config.spec);
}

Json write_qwen2(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  Json json = write_llama_like(spec, dropout);
  write_qwen_windows(spec, json);
  return json;
}

}  // namespace

Family qwen2_family() {
  constexpr std::string_view kVision =
      R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80})";
  return {
      .model_type = "qwen2",
      .architecture = "Qwen2ForCausalLM",
      .defaults =
          R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096})",
      .read = read_qwen2,
      .write = write_qwen2,
      .names = llama_tensor_names(),
      .towers = {{"qwen2_vl", "", kVision}, {"qwen2_5_vl", "", kVision}}};
}

}  // namespace megalith
