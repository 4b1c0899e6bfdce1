// OLMo 2: Llama with its norms after each branch, and on the queries and the keys.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kOlmo2Defaults = R"({
    "rms_norm_eps": 1e-5, "pad_token_id": 1, "eos_token_id": 50279})";

void read_olmo2(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  read_attention_bias(keys, config.spec);
  use_olmo_norms(config.spec);
}

}  // namespace

Family olmo2_family() {
  return {.model_type = "olmo2",
          .architecture = "Olmo2ForCausalLM",
          .defaults = kOlmo2Defaults,
          .read = read_olmo2,
          .names = olmo_tensor_names()};
}

}  // namespace megalith
