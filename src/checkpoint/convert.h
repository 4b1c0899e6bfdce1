// Converts a model to another format by streaming it from its files, so it is never all in memory.
#pragma once

#include "checkpoint/hf/config_json.h"
#include "checkpoint/reshard/lazy_tensor.h"
#include "tokenizer/tokenizer.h"

namespace megalith {

struct Conversion {
  enum class Target { kHuggingFace, kMegatron, kGguf };

  const ModelConfig& config;
  const ParamTable& table;
  const Weights& weights;
  std::map<std::string, std::string> side_files;  // The tokenizer's and the like, by name.
  Target target = Target::kHuggingFace;
  std::optional<DType> type;             // Without one, each tensor keeps its own.
  StoredTensors other_towers;            // Copied as they are, for Hugging Face's format.
  const Tokenizer* tokenizer = nullptr;  // GGUF needs it, and a type.
  bool in_q8 = false;                    // GGUF's Q8_0 takes the place of that type.
  std::map<std::string, std::string> dmc_arguments;  // For Megatron's format.
};

// A GGUF export may name its file in place of a folder. Its Modelfile is then NAME.Modelfile.
bool names_gguf_file(const fs::path& path);

// Refuses a folder that holds anything, or a file.
void require_new_folder(const fs::path& folder);

// The folder appears complete and synced, or not at all. Returns the bytes of its tensors, or
// nullopt if a signal stopped the work.
std::optional<int64_t> write_converted(const Conversion& conversion, const fs::path& folder);

}  // namespace megalith
