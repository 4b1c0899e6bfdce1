// GPT-NeoX's YAML files.
#pragma once

#include "config/dialects/keys.h"

namespace megalith {

Keys read_neox_files(const std::vector<fs::path>& files);

// Only the flags of the model's shape and its dropout, for the files that a checkpoint keeps.
Settings neox_model_settings(const std::vector<fs::path>& files);

}  // namespace megalith
