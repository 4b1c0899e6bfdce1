// From an example's words to its ids, and which of them count.
#pragma once

#include "base/error.h"
#include "data/example_fields.h"

namespace megalith {

// Safe from many threads at once.
class ExampleEncoder {
 public:
  // The tokenizer, which ready ids do without, must outlive this.
  ExampleEncoder(const Tokenizer* tokenizer, const ExampleRules& rules,
                 std::span<const int32_t> models_end_tokens);

  // A refusal does not name the file or the line.
  LabelledIds encode(const WrittenExample& example) const;

  // What to give a model so that it answers as in the example. Empty for text and ids.
  std::string prompt_of(const WrittenExample& example) const;

  // Whether its text spells the end token, as rows do that were formatted beforehand.
  bool spells_end(const WrittenExample& example) const;

  // Refuses a tokenizer's template that cannot be followed, which only messages need.
  void require_format() const;

  std::string describe() const;  // How messages are laid out, for the log.

  const std::optional<ChatFormat>& chat() const { return chat_; }
  std::optional<int32_t> end_of_text() const { return end_; }  // Also ends a plain answer.

 private:
  MarkedTokens encode_plainly(std::span<const ChatMessage> messages) const;

  const Tokenizer* tokenizer_;
  bool counts_all_;
  std::optional<ChatFormat> chat_;
  std::optional<Error> bad_template_;
  std::optional<int32_t> end_;
  std::string end_text_;
};

}  // namespace megalith
