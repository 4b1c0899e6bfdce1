// Reads a model's generation_config.json, with the meaning that transformers gives it.
#pragma once

#include "infer/generate.h"

namespace megalith {

// Applies the file, if it exists, to the settings that no flag in `typed` has set. Refuses a key
// that would change the text and that we do not implement. End tokens are read with the model's
// config instead. With `always_samples`, as in a server, "do_sample" is not needed and there is no
// default top-k.
void follow_generation_config(const fs::path& path, const Settings& typed, GenerateConfig& config,
                              bool always_samples = false);

}  // namespace megalith
