// Ollama's Modelfile. Ollama's templates are Go's, so the chat template is translated.
#pragma once

#include "chat/format.h"

namespace megalith {

struct ModelfileContents {
  std::string gguf_name;
  const Tokenizer& tokenizer;
  const std::optional<ChatFormat>& chat;
  std::vector<int32_t> end_tokens;
  std::string generation_config;  // The file's text, if there is one.
};

std::string modelfile_text(const ModelfileContents& contents);

}  // namespace megalith
