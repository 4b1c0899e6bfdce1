// What a multimodal checkpoint holds beside its text model. Megalith runs none of it, and saves it
// again unchanged.
#pragma once

#include "formats/stored_tensor.h"
#include "model/config/model_config.h"

namespace megalith {

// Where the text model may lie among a file's names.
inline constexpr std::string_view kTextPrefixes[] = {"model.language_model.",
                                                     "language_model.model.", "model."};

// The prefix of the text model among a checkpoint's tensors.
std::string find_text_prefix(const StoredTensors& tensors, const ModelConfig& config);

// Moves the tensors that are not the text model's into the result. Each is dense and row-major.
StoredTensors split_off_other_towers(StoredTensors& tensors, const ModelConfig& config,
                                     const std::string& origin);

// The processor's settings and the licence in a folder, by name.
std::map<std::string, std::string> processor_files(const fs::path& folder);

// A copy of some tensors in memory. A run keeps one, so that its saves do not depend on files that
// may be pruned or changed in the meantime.
class HeldTensors {
 public:
  explicit HeldTensors(StoredTensors tensors);
  HeldTensors(const HeldTensors&) = delete;

  const StoredTensors& tensors() const { return tensors_; }

 private:
  StoredTensors tensors_;
  std::string bytes_;
};

}  // namespace megalith
