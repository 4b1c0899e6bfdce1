// Conversations as ids, the same as transformers' apply_chat_template gives.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace megalith {

struct ChatMessage {
  std::string role;  // "system", "user", "assistant", or another that the template knows.
  std::string content;
};

struct MarkedTokens {
  std::vector<int32_t> ids;
  // For each id: whether it is an assistant's content, or the token that ends such a turn.
  std::vector<bool> is_answer;
};

// Cheap to copy, and safe from many threads at once. The tokenizer must outlive it.
class ChatFormat {
 public:
  // `choice` is --chat-template: chatml, llama2, llama3, mistral, a Jinja file, or empty for the
  // tokenizer's own, which gives nothing if it has none. Refuses a template that it cannot follow.
  static std::optional<ChatFormat> open(const Tokenizer& tokenizer, const std::string& choice);

  // Content that spells a special token stays text. Both refuse messages that the template rejects,
  // such as roles out of turn; the caller knows the file and line to add.
  MarkedTokens encode(std::span<const ChatMessage> messages) const;
  // Ends with the header that asks for an assistant's turn.
  std::vector<int32_t> prompt(std::span<const ChatMessage> messages) const;

  // What generation stops on: the token that ends an answer, then the end of a document.
  const std::vector<int32_t>& stop_ids() const;
  std::string describe() const;  // Its family and origin, for the log.

  // What to save in place of the tokenizer's files(): with a chosen template, they hold that
  // template, and their "eos_token" is the token that ends an answer.
  std::map<std::string, std::string> files() const;

 private:
  struct State;
  explicit ChatFormat(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace megalith
