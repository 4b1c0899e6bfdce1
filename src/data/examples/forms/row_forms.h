// Recognises a row's format (text, ids, chat or prompt-completion pair) from its fields. A field
// that could change what the row teaches either takes effect or is refused by name. Errors from
// here do not name the file or the line.
#pragma once

#include "data/examples/example.h"
#include "data/examples/forms/fields.h"
#include "data/sources.h"

namespace megalith {

enum class Form { kUnknown, kText, kIds, kChat, kPair };

// The form that a row with fields of these names has. A name's case does not matter.
Form form_of(const std::vector<std::string>& names, const DataConfig& config);
// The same, but also examines the values, since a chat can be under any name.
Form form_of(const Fields& row, const DataConfig& config);

// A table's header is its first row that names a form. `config` must outlive the reader.
std::unique_ptr<RowReader> open_rows(const fs::path& path, const DataConfig& config);

// An example before tokenisation. `form` says whether `text`, `ready` or `chat` holds it.
struct WrittenExample {
  Form form = Form::kUnknown;
  std::string text;
  size_t uncounted_bytes = 0;  // At the start of `text`.
  std::vector<Example> ready;
  Chat chat;
  float weight = 1;

  // For a pair. The chat template may already have rendered the prompt.
  bool has_text_prompt = false;
  std::string missing_half;  // For text that has one field of a pair: the missing field.
  // The leading messages that never count in the loss; see version1.h.
  int64_t version1_prompt = 0;
  std::string answer;  // For a prompt: the assistant's last message, which was taken off its chat.
};

WrittenExample read_example(Fields& row, const DataConfig& config, int64_t vocab_size);

// The field that holds a pair's prompt, as text or as messages. Empty if the row has none.
std::string prompt_key_of(const Fields& row, const ExampleRules& rules);

// A row's prompt without its answer, as a text or a chat. `key` may name the field. If `chats` is
// set, a chat is preferred.
WrittenExample read_prompt(Fields& row, const std::string& key, bool chats);
bool has_prompt(const std::vector<std::string>& names, const std::string& key);

}  // namespace megalith
