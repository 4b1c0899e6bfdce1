// What a row's fields mean: the forms in which people keep examples.
#pragma once

#include "data/sources.h"
#include "formats/rows.h"
#include "text/chat.h"

namespace megalith {

inline constexpr int32_t kIgnoredLabel = -100;

// labels[i] belongs to ids[i], and is predicted from the ids before it.
struct LabelledIds {
  std::vector<int32_t> ids, labels;
};

enum class Form { kUnknown, kText, kIds, kMessages, kShareGpt, kPair, kAlpaca };

// The form that a row with these fields has. A name's case does not matter.
Form form_of(const std::vector<std::string>& fields, const DataConfig& config);
std::vector<std::string> fields_of(const Json& row);

// A table's header is its first row that names a form. `config` must outlive the reader.
RowReader open_rows(const std::string& path, const DataConfig& config);

// An example as it was written. Its form says which members hold it.
struct WrittenExample {
  Form form = Form::kUnknown;
  std::string text;
  LabelledIds tokens;
  std::vector<ChatMessage> messages;
  size_t prompt_messages = 0;  // So many at the start never count, even an assistant's.
};

// A refusal does not name the file or the line.
WrittenExample read_example(const Json& row, const DataConfig& config, int64_t vocab_size);

// What a row asks, without any answer that it has: a text, or messages. `key` may name the field.
// If it `chats`, messages are preferred. A refusal does not name the file or the line.
WrittenExample read_prompt(const Json& row, const std::string& key, bool chats);
bool has_prompt(const std::vector<std::string>& fields, const std::string& key);

}  // namespace megalith
