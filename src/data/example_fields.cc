#include "data/example_fields.h"

#include <strings.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"

namespace megalith {
namespace {

bool same_name(const std::string& a, const std::string& b) {
  return strcasecmp(a.c_str(), b.c_str()) == 0;
}

bool has_name(const std::vector<std::string>& fields, const std::string& key) {
  return std::ranges::any_of(fields, [&](const auto& name) { return same_name(name, key); });
}

bool names_keys(const ExampleRules& rules) {
  return !rules.prompt_key.empty() || !rules.completion_key.empty();
}

std::pair<std::string, std::string> pair_keys(const ExampleRules& rules) {
  return {rules.prompt_key.empty() ? "prompt" : rules.prompt_key,
          rules.completion_key.empty() ? "completion" : rules.completion_key};
}

// Null where the row lacks it.
const Json& field(const Json& row, const std::string& key) {
  static const Json absent;
  if (row.contains(key)) return row[key];
  for (auto item = row.begin(); row.is_object() && item != row.end(); ++item) {
    if (same_name(item.key(), key)) return *item;
  }
  return absent;
}

[[noreturn]] void refuse_field(const std::string& key, const Json& value, std::string_view wanted) {
  refuse("\"{}\" is {:.60}, and must be {}; mend or remove the row", key, dump_json(value), wanted);
}

// An answer may be a bare number, and OpenAI's content a list of parts.
std::string text_in(const Json& row, const std::string& key) {
  const Json& value = field(row, key);
  if (value.is_string()) return value;
  if (value.is_number() || value.is_boolean()) return dump_json(value);
  if (!value.is_array()) refuse_field(key, value, "text");
  std::string text;
  for (const Json& part : value) {
    const Json& piece = part.is_object() ? field(part, "text") : part;
    if (!piece.is_string()) refuse_field(key, value, "text");
    text += piece.get<std::string>();
  }
  return text;
}

std::string optional_text_in(const Json& row, const std::string& key) {
  return field(row, key).is_null() ? "" : text_in(row, key);
}

// A table keeps a list as JSON in a cell.
Json list_in(const Json& row, const std::string& key, std::string_view wanted) {
  const Json& value = field(row, key);
  if (value.is_array()) return value;
  if (!value.is_string() || !value.get_ref<const std::string&>().starts_with('['))
    refuse_field(key, value, wanted);
  return parse_json(value.get<std::string>(), fmt::format("\"{}\"", key));
}

bool holds_messages(const Json& value) {
  if (!value.is_string()) return value.is_array();
  const auto& cell = value.get_ref<const std::string&>();
  if (!cell.starts_with("[{")) return false;
  try {
    const Json list = parse_json(cell, "the cell");
    return list[0].contains("role") && list[0].contains("content");
  } catch (const Error&) {
    return false;  // Text that happens to start so.
  }
}

std::string role_of(const std::string& speaker) {
  static const std::vector<std::string> kUsers = words_of("user human"),
                                        kAssistants =
                                            words_of("assistant gpt chatgpt bot bing bard model");
  if (has_name(kUsers, speaker)) return "user";
  if (has_name(kAssistants, speaker)) return "assistant";
  return same_name(speaker, "system") ? "system" : speaker;
}

// Returns how many at the start must not count. OpenAI marks such an answer with a weight of 0.
size_t add_messages(const Json& row, const std::string& key, std::vector<ChatMessage>& messages) {
  size_t uncounted = 0;
  bool has_counted = false;
  constexpr std::string_view kWanted = R"(a list of {"role": ..., "content": ...})";
  for (const Json& turn : list_in(row, key, kWanted)) {
    const bool share_gpt = turn.contains("from");
    const Json& speaker = field(turn, share_gpt ? "from" : "role");
    if (!speaker.is_string()) refuse_field(key, turn, kWanted);
    if (!field(turn, "tool_calls").empty()) {
      refuse("a message has \"tool_calls\", which are not rendered; write them into its content");
    }
    const std::string role = role_of(speaker);
    messages.push_back({role, text_in(turn, share_gpt ? "value" : "content")});
    if (role != "assistant") continue;
    const bool counts = field(turn, "weight") != 0;
    if (!counts && has_counted)
      refuse("an answer of \"weight\" 0 follows one that counts; end the row before it");
    has_counted |= counts;
    if (!counts) uncounted = messages.size();
  }
  return uncounted;
}

// TRL's prompts and completions are strings, or lists of messages.
void add_side(const Json& row, const std::string& key, const char* role,
              std::vector<ChatMessage>& messages) {
  if (holds_messages(field(row, key))) {
    add_messages(row, key, messages);
  } else {
    messages.push_back({role, text_in(row, key)});
  }
}

void add_system_line(const Json& row, WrittenExample& example) {
  const std::string line = optional_text_in(row, "system");
  std::vector<ChatMessage>& messages = example.messages;
  if (line.empty() || (!messages.empty() && messages[0].role == "system")) return;
  messages.insert(messages.begin(), {"system", line});
  ++example.prompt_messages;
}

// All but the output.
std::vector<ChatMessage> alpaca_prompt(const Json& row) {
  constexpr std::string_view kWanted = "a list of [prompt, answer]";
  std::vector<ChatMessage> messages;
  if (const Json& history = field(row, "history");
      history.is_array() || (history.is_string() && history != "")) {
    for (const Json& pair : list_in(row, "history", kWanted)) {
      if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string())
        refuse_field("history", history, kWanted);
      messages.insert(messages.end(), {{"user", pair[0]}, {"assistant", pair[1]}});
    }
  }
  const std::string input = optional_text_in(row, "input");
  messages.push_back({"user", text_in(row, "instruction") + (input.empty() ? "" : "\n\n" + input)});
  return messages;
}

// The field that holds the prompt, or nothing. A "text" often has the answer too, so it is last.
std::string prompt_field(const std::vector<std::string>& fields, const std::string& key,
                         bool chats) {
  std::vector<std::string> keys = {"prompt", "instruction", "question", "text"};
  keys.insert(chats ? keys.begin() : keys.end() - 1, {"messages", "conversations"});
  for (const std::string& known : key.empty() ? keys : std::vector{key}) {
    if (has_name(fields, known)) return known;
  }
  return "";
}

std::vector<int32_t> ids_in(const Json& row, const std::string& key, int64_t vocab_size) {
  std::vector<int32_t> ids;
  for (const Json& item : list_in(row, key, "a list of whole numbers")) {
    if (!item.is_number() || item.get<double>() != std::trunc(item.get<double>()))
      refuse("\"{}\" holds {:.60}, which is no whole number; mend the row", key, dump_json(item));
    const auto id = item.get<double>();
    if ((id < 0 || id >= double(vocab_size)) && !(key == "labels" && id == kIgnoredLabel)) {
      refuse(
          "\"{}\" holds {}, and only 0 to {} can be there; was it made with another model's "
          "tokenizer?",
          key, id, vocab_size - 1);
    }
    ids.push_back(int32_t(id));
  }
  return ids;
}

LabelledIds ready_ids(const Json& row, bool counts_all, int64_t vocab_size) {
  const std::vector<int32_t> ids = ids_in(row, "input_ids", vocab_size);
  const auto beside = [&](const std::string& key, int64_t limit, std::vector<int32_t> otherwise) {
    if (field(row, key).is_null()) return otherwise;
    std::vector<int32_t> values = ids_in(row, key, limit);
    if (values.size() != ids.size()) {
      refuse("\"{}\" has {} entries and \"input_ids\" has {}; give one for each id, unshifted", key,
             values.size(), ids.size());
    }
    return values;
  };
  const std::vector<int32_t> labels = beside("labels", vocab_size, ids);
  const std::vector<int32_t> seen = beside("attention_mask", 2, std::vector(ids.size(), 1));
  LabelledIds tokens;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!seen[i]) continue;  // Padding.
    tokens.ids.push_back(ids[i]);
    tokens.labels.push_back(counts_all && labels[i] == kIgnoredLabel ? ids[i] : labels[i]);
  }
  return tokens;
}

[[noreturn]] void refuse_fields(const Json& row, const DataConfig& config) {
  const std::vector<std::string> fields = fields_of(row);
  const auto [prompt, completion] = pair_keys(config.examples);
  // Half of a known pair is a broken row, and not another kind of file.
  for (const auto& [first, second] : {std::pair(prompt, completion), {"instruction", "output"}}) {
    const bool has_first = !field(row, first).is_null();
    if (!has_first && field(row, second).is_null() && !names_keys(config.examples)) continue;
    refuse(
        "there is no value for \"{}\" among [{:.300}]; mend or remove the row, or name its fields "
        "with --prompt-key and --completion-key",
        has_first ? second : first, join(fields, ", "));
  }
  refuse(
      "there is no key \"{}\", only [{:.300}]; name a prompt and its answer with --prompt-key and "
      "--completion-key, or the text with --json-keys. Known without flags: prompt and completion, "
      "instruction and output, messages, conversations, input_ids",
      config.json_key, join(fields, ", "));
}

}  // namespace

// A file of several forms that went through a table has every field in every row, most of them
// null.
std::vector<std::string> fields_of(const Json& row) {
  std::vector<std::string> fields;
  for (const auto& item : row.items()) {
    if (!item.value().is_null()) fields.push_back(item.key());
  }
  return fields;
}

Form form_of(const std::vector<std::string>& fields, const DataConfig& config) {
  const auto has = [&](const std::string& key) { return has_name(fields, key); };
  const auto [prompt, completion] = pair_keys(config.examples);
  const bool pair = has(prompt) && has(completion);
  if (names_keys(config.examples)) return pair ? Form::kPair : Form::kUnknown;
  if (config.json_key != "text") return has(config.json_key) ? Form::kText : Form::kUnknown;
  if (has("input_ids")) return Form::kIds;
  if (has("messages")) return Form::kMessages;
  if (has("conversations")) return Form::kShareGpt;
  if (pair) return Form::kPair;
  if (has("instruction") && has("output")) return Form::kAlpaca;
  return has("text") ? Form::kText : Form::kUnknown;
}

RowReader open_rows(const std::string& path, const DataConfig& config) {
  return {path, [&config](const auto& names) { return form_of(names, config) != Form::kUnknown; }};
}

WrittenExample read_example(const Json& row, const DataConfig& config, int64_t vocab_size) {
  WrittenExample example{.form = form_of(fields_of(row), config)};
  switch (example.form) {
    case Form::kUnknown:
      refuse_fields(row, config);
    case Form::kText:
      example.text = text_in(row, config.json_key);
      break;
    case Form::kIds:
      example.tokens = ready_ids(row, config.examples.train_on_prompt, vocab_size);
      break;
    case Form::kMessages:
      example.prompt_messages = add_messages(row, "messages", example.messages);
      break;
    case Form::kShareGpt:
      example.prompt_messages = add_messages(row, "conversations", example.messages);
      break;
    case Form::kPair:
      add_side(row, pair_keys(config.examples).first, "user", example.messages);
      example.prompt_messages = example.messages.size();
      add_side(row, pair_keys(config.examples).second, "assistant", example.messages);
      break;
    case Form::kAlpaca:
      example.messages = alpaca_prompt(row);
      example.messages.push_back({"assistant", text_in(row, "output")});
      break;
  }
  if (!example.messages.empty()) add_system_line(row, example);
  return example;
}

bool has_prompt(const std::vector<std::string>& fields, const std::string& key) {
  return !prompt_field(fields, key, /*chats=*/false).empty();
}

WrittenExample read_prompt(const Json& row, const std::string& key, bool chats) {
  const std::string name = prompt_field(fields_of(row), key, chats);
  if (name.empty()) {
    refuse("there is no {} among [{:.300}]; name the prompt's field with --prompt-key",
           key.empty() ? "prompt, instruction, question, messages or text" : key,
           join(fields_of(row), ", "));
  }
  WrittenExample asked{.form = Form::kMessages};
  std::vector<ChatMessage>& messages = asked.messages;
  const bool is_list = name == "messages" || name == "conversations";
  if (is_list || holds_messages(field(row, name))) {
    add_messages(row, name, messages);
    if (!messages.empty() && messages.back().role == "assistant") messages.pop_back();
    chats = true;
  } else if (!field(row, name).is_string()) {
    refuse_field(name, field(row, name), "text");
  } else {
    messages = name == "instruction" ? alpaca_prompt(row)
                                     : std::vector<ChatMessage>{{"user", text_in(row, name)}};
  }
  add_system_line(row, asked);
  if (chats) return asked;
  std::vector<std::string> lines(messages.size());
  std::ranges::transform(messages, lines.begin(), &ChatMessage::content);
  return {.form = Form::kText, .text = join(lines, "\n")};
}

}  // namespace megalith
