// Tokenises examples.
#pragma once

#include "base/error.h"
#include "data/examples/forms/row_forms.h"
#include "tokenizer/verbatim.h"

namespace megalith {

// Turns an example's text into ids and loss weights. It is thread-safe.
class ExampleEncoder {
 public:
  // The tokenizer must outlive this object. It may be null if the rows already hold ids.
  ExampleEncoder(const Tokenizer* tokenizer, const ExampleRules& rules,
                 std::span<const int32_t> models_end_tokens);

  // One row may yield several examples. Errors do not name the file or the line.
  std::vector<Example> encode(WrittenExample example) const;

  // The ids of a result of read_prompt(). Those of a chat end by asking for an answer.
  std::vector<int32_t> encode_prompt(const WrittenExample& asked) const;

  // The prompt that precedes the example's answer. It is empty for plain text and for ids.
  std::string prompt_of(const WrittenExample& example) const;
  // The message fields and template variables that the chat template never reads.
  std::vector<std::string> unused_fields(const Chat& chat) const;

  // Throws if the tokenizer's chat template is unusable, which matters only for chats.
  void require_format() const;

  std::string describe() const;  // How messages are laid out, for the log.
  std::string identity() const;  // A digest of everything that the ids depend on, except the flags.

  const std::optional<ChatFormat>& chat() const { return chat_; }
  std::optional<int32_t> end_of_text() const { return end_; }  // Also ends a plain answer.

 private:
  // The prompt of a prompt-completion pair, if the chat template has already rendered it.
  const ChatMessage* rendered_prompt(const WrittenExample& example) const;
  // Appends `text`, giving `weight` to the part from offset `counted` on, and then `end` unless the
  // text already ends with it.
  void append(std::string_view text, size_t counted, float weight, std::optional<int32_t> end,
              WeightedIds& sequence) const;
  void add_break(std::string& text, std::string_view before, std::string_view next) const;
  WeightedIds encode_plainly(const Chat& chat) const;
  std::vector<WeightedIds> encode_words(const WrittenExample& example) const;

  const Tokenizer* tokenizer_;
  bool counts_all_, is_version1_;
  std::optional<ChatFormat> chat_;
  std::optional<Error> bad_template_;
  std::optional<VerbatimEncoder> verbatim_;
  std::optional<int32_t> end_;
  std::time_t now_ = 0;  // The current time that the template sees.
};

}  // namespace megalith
