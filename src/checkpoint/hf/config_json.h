// Reads and writes Hugging Face's config.json.
#pragma once

#include <optional>

#include "io/json.h"
#include "model/config/model_config.h"
#include "tensor/dtype.h"

namespace megalith {

// Refuses, in one message, every setting that would change the maths in a way that we do not
// implement.
ModelConfig parse_model_config(std::string text, const std::string& origin);

// The config of a multimodal model's text model alone, under its family's own model_type.
ModelConfig text_model_of(const ModelConfig& config);

// The config.json in `folder`, with the end tokens of its generation_config.json.
ModelConfig read_model_config(const fs::path& folder);
// Adds the end tokens of generation_config.json, which is often the only file that lists a chat
// model's end-of-turn token.
void add_end_tokens(const fs::path& folder, ModelConfig& config);

// The ids that a config.json or a generation_config.json gives as "eos_token_id".
std::vector<int32_t> end_tokens_of(const Json& config);

// The config of the first Hugging Face class that expresses `spec` exactly, or else our own.
ModelConfig make_model_config(const ModelSpec& spec, const DropoutProbabilities& dropout,
                              std::optional<int32_t> end_token);

// The text to save beside weights of `type`. Keys that we do not know are carried over.
std::string saved_config_text(const ModelConfig& config, DType type);

}  // namespace megalith
