// Where a chat template comes from: the tokenizer's files, a file of the user's, or us.
#pragma once

#include <optional>
#include <string>

#include "text/side_files.h"
#include "text/tokenizer.h"

namespace megalith {

struct ChatSource {
  std::string text;    // Jinja.
  std::string origin;  // For errors.
};

std::optional<ChatSource> own_chat_source(const Files& files);

// `choice` is --chat-template. Refuses a named format whose marks the tokenizer lacks.
ChatSource chosen_chat_source(const std::string& choice, const Tokenizer& tokenizer);

}  // namespace megalith
