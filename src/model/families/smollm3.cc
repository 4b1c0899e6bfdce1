// SmolLM3: Llama in which every fourth layer has no positions.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_smollm3(ConfigReader& keys, ModelConfig& config) {
  read_llama_like(keys, config);
  ModelSpec& spec = config.spec;
  read_attention_bias(keys, spec);
  read_mlp_bias(keys, spec);
  // Despite its name, the list has a 1 for each layer that has rotary positions.
  const std::string list = "no_rope_layers";
  const Json listed = keys.holds(list) ? keys.use(list).array(list) : Json::array();
  const auto is_flag = [](const Json& value) { return value == 0 || value == 1; };
  if (!listed.empty() &&
      (std::ssize(listed) < spec.layers() || !std::ranges::all_of(listed, is_flag)))
    return keys.unsupported(list, "give a 0 or a 1 for each layer");
  const auto by_interval = all_but_every(keys, "no_rope_layer_interval", 4);
  const auto lacks_rotary = [&](int64_t layer) {
    return listed.empty() ? !by_interval(layer) : listed[layer] == 0;
  };
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    if (lacks_rotary(layer)) spec.blocks[layer].attention.rotary.reset();
  }
  keys.use("sliding_window");
  if (keys.flag("use_sliding_window", false) || keys.holds("layer_types"))
    read_windows(keys, lacks_rotary, spec);
}

}  // namespace

Family smollm3_family() {
  return {.model_type = "smollm3",
          .architecture = "SmolLM3ForCausalLM",
          .defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                          "rope_theta": 2e6, "tie_word_embeddings": true, "pad_token_id": 128004})",
          .read = read_smollm3,
          .names = llama_tensor_names()};
}

}  // namespace megalith
