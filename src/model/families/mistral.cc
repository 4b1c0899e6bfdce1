// Mistral, and the text of Mistral Small 3.1: Llama with a sliding window.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_mistral(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  read_windows(
      keys, [](int64_t) { return true; }, config.spec);
}

Json write_mistral(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  Json json = write_llama_like(spec, dropout);
  write_windows(spec, /*with_layer_types=*/false, json);
  return json;
}

}  // namespace

Family mistral_family() {
  return {
      .model_type = "mistral",
      .architecture = "MistralForCausalLM",
      .defaults =
          R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})",
      .read = read_mistral,
      .write = write_mistral,
      .names = llama_tensor_names(),
      .towers = {{"mistral3", "mistral"}}};
}

}  // namespace megalith
