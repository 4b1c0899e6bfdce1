// What a multimodal checkpoint holds beside its text model. Megalith runs none of it, and saves it
// again unchanged.
#pragma once

#include "formats/stored_tensor.h"
#include "model/config/model_config.h"

namespace megalith {

// Where the text model may lie among a file's names.
inline constexpr std::string_view kTextPrefixes[] = {"model.language_model.",
                                                     "language_model.model.", "model."};

struct OtherTowers {
  StoredTensors tensors;                     // Each is dense and row-major.
  std::map<std::string, std::string> files;  // The processor's and the like, by name.

  int64_t tensor_bytes() const;
};

// Finds the text model among a checkpoint's tensors, and sets the config's `file_prefix`. Moves the
// other tensors into the result, along with the other files of the folder.
OtherTowers split_off_other_towers(StoredTensors& tensors, const fs::path& folder,
                                   ModelConfig& config);

}  // namespace megalith
