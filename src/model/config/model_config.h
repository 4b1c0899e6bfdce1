// What a config.json says of a model.
#pragma once

#include "model/spec.h"

namespace megalith {

// What some files call a model's tensors: a family's names, with `prefix` in place of "model.".
struct Naming {
  std::string family;
  std::string prefix = "model.";
};

struct ModelConfig {
  std::string family;  // Its model_type: "llama".
  ModelSpec spec;
  DropoutProbabilities dropout;
  std::vector<int32_t> end_tokens;
  std::vector<std::string> without_effect;  // The keys that have no effect in Megalith.
  std::string text;                         // The file itself.
  std::string base;  // The base model that adapters go on: an absolute path or a hub name.
  bool is_quantized_on_load = false;  // Whether `spec` is in 4 bits, although the files are not.

  bool is_tower = false;  // Whether it is a TextTower. `family` is then that of its text model.
  std::string file_prefix = "model.", module_prefix = "model.", second_prefix;
  Naming in_weights() const { return {family, file_prefix}; }
  Naming in_adapters() const { return {family, module_prefix}; }
  std::vector<Naming> in_saved_adapters() const {
    if (second_prefix.empty()) return {in_adapters()};
    return {in_adapters(), {family, second_prefix}};
  }
};

}  // namespace megalith
