// A family is one model_type of transformers: how to read its config.json, and what its files call
// our parameters. Each is one file, model/families/NAME.cc, which defines `Family NAME_family()`.
// The build finds that file by itself.
#pragma once

#include <span>

#include "io/json.h"
#include "model/config/model_config.h"

namespace megalith {

class ConfigReader;

// How a tensor in a file relates to our parameter.
enum class Arrangement {
  kPlain,
  kTransposed,   // [in, out], as in GPT-2's Conv1D.
  kByHead,       // Q, K and V interleaved head by head, as in GPT-NeoX.
  kConvolution,  // [channels, 1, taps]
  kEachExpert,   // A tensor for each expert, whose number takes the place of "{}" in the name.
  kAllExperts,   // [experts, out, in]
  // gpt-oss's [experts, in, out], or [experts, out] for a bias. Gate and value rows take turns.
  kTransposedExperts,
};

// Maps one of our names to the family's. Ours is a module, or a section of a fused matrix as in
// model/linears.h. Both omit ".weight" or ".bias" if the parameter has such an ending, and inside a
// block they omit the block's prefix and number. A rule for what the model lacks is ignored. If
// ours has the ending, theirs is the whole name. In a layer with experts, a rule for "shared.down"
// comes before that for "mlp.down".
struct NameRule {
  std::string_view ours, theirs;
  Arrangement layout = Arrangement::kPlain;
};

struct TensorNames {
  std::string_view block_prefix;  // "model.layers."
  std::vector<NameRule> rules;

  // These rules take the place of any for the same names of ours.
  TensorNames with(const std::vector<NameRule>& others) &&;
};

// A model_type whose text model is of this family, and whose files may hold other tensors too: a
// vision or audio tower, or heads that predict further tokens.
struct TextTower {
  std::string_view model_type;
  // The model_type of its text_config, if that chooses between families.
  std::string_view text_type;
  std::string_view defaults = "{}";  // Those that differ from the family's.
  // Where the text model lies in the class that transformers opens for generation, and so in PEFT.
  std::string_view module_prefix = "model.language_model.";
  // Where it lies in the multimodal class, if that is another. An adapter is saved for both.
  std::string_view second_prefix;
};

struct Family {
  std::string_view model_type;
  std::string_view architecture;     // The class in transformers.
  std::string_view defaults = "{}";  // A JSON object with that class's values for absent keys.
  // Fills in the spec and the dropout. It must read or refuse every key that changes the maths.
  void (*read)(ConfigReader& keys, ModelConfig& config);
  // Returns the family's config that comes closest to a spec. It may be null: only a model that is
  // made from flags or converted from another trainer needs it, since a loaded model is saved with
  // its original config.json.
  Json (*write)(const ModelSpec& spec, const DropoutProbabilities& dropout) = nullptr;
  TensorNames names;
  std::vector<TextTower> towers;
};

// For architectures that transformers has no class for. Its files use our own names.
inline constexpr std::string_view kOwnFamily = "megalith";

std::span<const Family> families();  // Sorted by name, with our own family last.
const Family* find_family(std::string_view model_type);

}  // namespace megalith
