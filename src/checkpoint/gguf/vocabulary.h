// A tokenizer as GGUF's keys. llama.cpp runs only the tokenizers that are built into it, so one
// that it would run differently is refused.
#pragma once

#include "chat/format.h"
#include "formats/gguf.h"
#include "model/config/model_config.h"

namespace megalith {

void write_gguf_vocabulary(const Tokenizer& tokenizer, const std::optional<ChatFormat>& chat,
                           const ModelConfig& config, GgufHeader& header);

// The tokens that end an answer or a text, the most telling first.
std::vector<int32_t> all_end_tokens(const Tokenizer& tokenizer,
                                    const std::optional<ChatFormat>& chat,
                                    const ModelConfig& config);

}  // namespace megalith
