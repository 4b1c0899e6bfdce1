// From one path of the data flags to its tokens.
#pragma once

#include <string>

#include "data/sources.h"
#include "formats/token_file.h"

namespace megalith {

// Whether `path` is text or JSON Lines. Told from names alone, so that a pipe is not drained.
bool is_text_path(const std::string& path, const DataConfig& config);

// `path` is a prefix, either of its files, preprocess's --output-prefix, or text to tokenise now.
// Ids are spot-checked against the vocabulary.
TokenFile open_data_path(const std::string& path, const DataConfig& config,
                         const DataContext& context);

}  // namespace megalith
