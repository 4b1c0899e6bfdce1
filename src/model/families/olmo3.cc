// OLMo 3: OLMo 2 in which three layers in four have a window, and only the others have YaRN.
#include "model/config/common.h"

namespace megalith {
namespace {

constexpr std::string_view kOlmo3Defaults = R"({
    "rms_norm_eps": 1e-5, "pad_token_id": 1, "eos_token_id": 50279, "sliding_window": 4096})";

void read_olmo3(ConfigReader& keys, ModelConfig& config) {
  read_llama_layers(keys, config);
  ModelSpec& spec = config.spec;
  read_attention_bias(keys, spec);
  use_olmo_norms(spec);
  read_windows(
      keys, [](int64_t layer) { return layer % 4 != 3; }, spec);
  // transformers 4 gives every layer rope_theta, and version 5 gives it only to those with no
  // window.
  constexpr double kBase = 5e5;
  if (keys.real("rope_theta", kBase) != kBase && !keys.holds("rope_parameters"))
    keys.unsupported(
        "rope_theta",
        "versions of transformers disagree on it, so give rope_parameters for each layer type");
  read_rotary_by_layer_type(keys, keys.real("rope_theta", kBase), kBase, spec);
}

}  // namespace

Family olmo3_family() {
  return {.model_type = "olmo3",
          .architecture = "Olmo3ForCausalLM",
          .defaults = kOlmo3Defaults,
          .read = read_olmo3,
          .names = olmo_tensor_names()};
}

}  // namespace megalith
