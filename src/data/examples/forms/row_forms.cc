#include "data/examples/forms/row_forms.h"

#include "base/error.h"
#include "base/strings.h"
#include "data/examples/forms/messages.h"
#include "data/examples/forms/pairs.h"
#include "data/examples/forms/pretokenized.h"
#include "data/examples/forms/unread_fields.h"
#include "data/examples/forms/version1.h"

namespace megalith {
namespace {

using Names = std::vector<std::string>;

// A form, and the fields that hold it.
struct Layout {
  Form form = Form::kUnknown;
  std::string key, answer_key;
};

bool names_keys(const ExampleRules& rules) {
  return !rules.prompt_key.empty() || !rules.completion_key.empty();
}

Layout pair_of(const ExampleRules& rules) {
  return {Form::kPair, rules.prompt_key.empty() ? "prompt" : rules.prompt_key,
          rules.completion_key.empty() ? "completion" : rules.completion_key};
}

Names those_among(const Names& names, std::span<const std::string> wanted) {
  Names found;
  std::ranges::copy_if(wanted, std::back_inserter(found),
                       [&](const std::string& name) { return has_name(names, name); });
  return found;
}

Names prompt_keys(const Names& names) {
  static const Names kPrompts = words_of("prompt instruction question query problem");
  const Names found = those_among(names, kPrompts);
  return found.empty() ? those_among(names, Names{"input"}) : found;
}

Names answer_keys(const Names& names) {
  static const Names kAnswers = words_of("completion output response solution answer chosen");
  return those_among(names, kAnswers);
}

// Finds a pair under the less common names, if they are unambiguous. A flag may name either half.
Layout other_pair(const Names& names, const ExampleRules& rules) {
  Names prompts =
      rules.prompt_key.empty() ? prompt_keys(names) : those_among(names, Names{rules.prompt_key});
  if (prompts.empty() && rules.prompt_key.empty() && names_keys(rules))
    prompts = those_among(names, Names{"messages", "conversations"});
  const Names answers = rules.completion_key.empty()
                            ? answer_keys(names)
                            : those_among(names, Names{rules.completion_key});
  if (prompts.size() != 1 || answers.size() != 1 || same_name(prompts[0], answers[0])) return {};
  return {Form::kPair, prompts[0], answers[0]};
}

Names chat_keys(const Fields& row) {
  Names keys = row.names();
  std::erase_if(keys, [&](const std::string& key) {
    return same_name(key, "history") || !holds_messages(row.peek(key));
  });
  return keys;
}

// `row` is null where only the names are known.
Layout layout_of(const Names& names, const Fields* row, const DataConfig& config) {
  const auto has = [&](std::string_view key) { return has_name(names, key); };
  const ExampleRules& rules = config.examples;
  Layout pair = pair_of(rules);
  const bool has_pair = has(pair.key) && has(pair.answer_key);
  if (!rules.messages_key.empty())
    return has(rules.messages_key) ? Layout{Form::kChat, rules.messages_key} : Layout{};
  if (names_keys(rules)) return has_pair ? pair : other_pair(names, rules);
  if (config.json_key != "text")
    return has(config.json_key) ? Layout{Form::kText, config.json_key} : Layout{};
  if (has("input_ids")) return {Form::kIds};
  if (has("messages")) return {Form::kChat, "messages"};
  if (has("conversations")) return {Form::kChat, "conversations"};
  if (has_pair) return pair;
  if (has("instruction") && has("output")) return {Form::kPair, "instruction", "output"};
  if (has("text")) return {Form::kText, "text"};
  // A chat in a field with a prompt's name is only the prompt.
  Layout other = other_pair(names, rules);
  const Names chats = row ? chat_keys(*row) : Names{};
  if (chats.size() != 1 || same_name(chats[0], other.key) || same_name(chats[0], other.answer_key))
    return other;
  return {Form::kChat, chats[0]};
}

// A file of several forms that went through a table has every field in every row, most of them
// null or empty.
Layout layout_of(const Fields& row, const DataConfig& config) {
  const Layout layout = layout_of(row.names(/*with_empty=*/false), &row, config);
  return layout.form != Form::kUnknown ? layout : layout_of(row.names(), &row, config);
}

// The field that a row lacks, if it has only the other half of a usual pair.
std::string missing_half(const Fields& row, const ExampleRules& rules) {
  for (const Layout& pair : {pair_of(rules), {Form::kPair, "instruction", "output"}}) {
    const bool has_first = row.has_value(pair.key);
    if (has_first || row.has_value(pair.answer_key) || names_keys(rules))
      return has_first ? pair.answer_key : pair.key;
  }
  return "";
}

[[noreturn]] void refuse_half(const Fields& row, const std::string& missing) {
  refuse(
      "there is no value for \"{}\" among [{:.300}]; mend or remove the row, or name its fields "
      "with --prompt-key and --completion-key",
      missing, join(row.names(), ", "));
}

[[noreturn]] void refuse_fields(const Fields& row, const DataConfig& config) {
  const std::string& named = config.examples.messages_key;
  if (!named.empty()) refuse_half(row, named);
  if (const Names chats = chat_keys(row); chats.size() > 1 && !names_keys(config.examples)) {
    refuse("there is a chat in each of [{:.300}]; choose one with --messages-key",
           join(chats, ", "));
  }
  const Names prompts = prompt_keys(row.names()), answers = answer_keys(row.names());
  if (config.examples.completion_key.empty() && !prompts.empty() && answers.size() > 1)
    refuse("each of [{}] may be the answer; choose one with --completion-key", join(answers, ", "));
  if (config.examples.prompt_key.empty() && prompts.size() > 1)
    refuse("each of [{}] may be the prompt; choose one with --prompt-key", join(prompts, ", "));
  if (const std::string missing = missing_half(row, config.examples); !missing.empty())
    refuse_half(row, missing);
  refuse(
      "there is no key \"{}\", only [{:.300}]; name a prompt and its answer with --prompt-key and "
      "--completion-key, or the text with --json-keys. Known without flags: prompt and completion, "
      "instruction and output, question and answer, a list of messages, input_ids",
      config.json_key, join(row.names(), ", "));
}

// The field that holds the prompt, or nothing. A "text" often has the answer too, so it is last.
std::string prompt_field(const Names& names, const std::string& key, bool chats) {
  Names keys = words_of("prompt instruction question text query problem input");
  keys.insert(chats ? keys.begin() : keys.begin() + 3, {"messages", "conversations"});
  const Names found = those_among(names, key.empty() ? keys : Names{key});
  return found.empty() ? "" : found[0];
}

[[noreturn]] void refuse_size() { refuse("a field is too large for a chat template; shorten it"); }

}  // namespace

Form form_of(const Names& names, const DataConfig& config) {
  return layout_of(names, nullptr, config).form;
}

Form form_of(const Fields& row, const DataConfig& config) { return layout_of(row, config).form; }

std::unique_ptr<RowReader> open_rows(const fs::path& path, const DataConfig& config) {
  const bool is_version1 = config.examples.version == 1;
  const auto is_header = [&config, is_version1](const Names& names) {
    return is_version1 ? names_version1_form(names, config)
                       : form_of(names, config) != Form::kUnknown;
  };
  return std::make_unique<RowReader>(
      path, is_header, is_version1 ? ReaderVersion::kFirstRelease : ReaderVersion::kCurrent);
}

WrittenExample read_example(Fields& row, const DataConfig& config, int64_t vocab_size) try {
  const Layout layout = layout_of(row, config);
  refuse_preferences(row, layout.form, std::array{layout.key, layout.answer_key}, config);
  WrittenExample example{.form = layout.form};
  switch (layout.form) {
    case Form::kUnknown:
      refuse_fields(row, config);
    case Form::kText:
      example.text = text_in(layout.key, row.take(layout.key));
      if (config.json_key == "text") example.missing_half = missing_half(row, config.examples);
      if (row.has_null(example.missing_half)) refuse_half(row, example.missing_half);
      break;
    case Form::kIds:
      example.ready = read_pretokenized(row, vocab_size, config.examples.train_on_prompt);
      break;
    case Form::kChat:
      add_messages(row, layout.key, Turns::kCounted, example.chat);
      break;
    case Form::kPair:
      add_prompt(row, layout.key, layout.answer_key, example.chat);
      add_completion(row, layout.answer_key, holds_messages(row.peek(layout.key)), example.chat);
      break;
  }
  if (!example.chat.messages.empty()) add_chat_fields(row, example.chat);
  example.has_text_prompt = layout.form == Form::kPair && !holds_messages(row.peek(layout.key));
  example.weight = take_weight(row, /*of_row=*/true).value_or(1);
  refuse_unread_fields(row, example);
  return example;
} catch (const jinja::Stop&) {
  refuse_size();
}

std::string prompt_key_of(const Fields& row, const ExampleRules& rules) {
  const std::string& named = rules.prompt_key.empty() ? rules.messages_key : rules.prompt_key;
  if (!named.empty() && !row.has_value(named)) refuse_half(row, named);
  if (!named.empty()) return named;
  Names keys = prompt_keys(row.names(/*with_empty=*/false));
  if (keys.empty())
    keys = those_among(row.names(/*with_empty=*/false), Names{"messages", "conversations"});
  if (keys.size() > 1 && keys[0] != "prompt")
    refuse("each of [{}] may be the prompt; choose one with --prompt-key", join(keys, ", "));
  return keys.empty() ? "" : keys[0];
}

bool has_prompt(const Names& names, const std::string& key) {
  return !prompt_field(names, key, /*chats=*/false).empty();
}

WrittenExample read_prompt(Fields& row, const std::string& key, bool chats) try {
  std::string name = prompt_field(row.names(), key, chats || row.has_value("tools"));
  if (name.empty() && key.empty() && chat_keys(row).size() == 1) name = chat_keys(row)[0];
  if (name.empty()) {
    refuse("there is no {} among [{:.300}]; name the prompt's field with --prompt-key",
           key.empty() ? "prompt, instruction, question, messages or text" : key,
           join(row.names(), ", "));
  }
  WrittenExample asked{.form = Form::kChat};
  std::vector<ChatMessage>& messages = asked.chat.messages;
  if (name == "messages" || name == "conversations" || holds_messages(row.peek(name))) {
    add_messages(row, name, Turns::kPrompt, asked.chat);
    if (!messages.empty() && messages.back().is_answer()) {
      asked.answer = std::move(messages.back().content);
      messages.pop_back();
    }
    chats = true;
  } else if (!row.peek(name).as_text()) {
    refuse_field(name, row.peek(name), "text");
  } else {
    add_prompt(row, name, "", asked.chat);
  }
  add_chat_fields(row, asked.chat);
  refuse_unread_prompt_fields(row, asked);
  if (chats || !asked.chat.variables.keys.empty()) return asked;
  Names lines(messages.size());
  std::ranges::transform(messages, lines.begin(), &ChatMessage::content);
  return {.form = Form::kText, .text = join(lines, "\n")};
} catch (const jinja::Stop&) {
  refuse_size();
}

}  // namespace megalith
