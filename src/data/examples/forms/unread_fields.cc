#include "data/examples/forms/unread_fields.h"

#include "base/error.h"
#include "base/strings.h"
#include "data/examples/forms/messages.h"
#include "data/examples/forms/pretokenized.h"

namespace megalith {
namespace {

using jinja::Value;

[[noreturn]] void refuse_preference(const std::string& key, std::string_view way_out) {
  refuse(
      "\"{}\" makes this a row of preferences; to train on chosen and rejected answers, run "
      "`megalith train --objective dpo` with the same --load and --data-path. To train on good "
      "answers alone, {}",
      key, way_out);
}

bool says_bad(const Value& label) {
  return number_in(label).value_or(1) <= 0 ||
         (label.as_text() && is_one_of(label.text().bytes, {"rejected", "undesirable", "bad", "no",
                                                            "wrong", "incorrect"}));
}

// Data sets often keep, beside an example, the parts that it was made of.
bool is_repeated(const Value& value, const WrittenExample& example) {
  if (const jinja::Collection* all = value.as_collection()) {
    const Value* content = all->find("content");
    if (!content) content = all->find("value");
    if (content) return is_repeated(*content, example);
    return std::ranges::all_of(all->values,
                               [&](const Value& each) { return is_repeated(each, example); });
  }
  if (value.is_null()) return true;
  const std::string text = text_in("", value);
  if (example.form == Form::kText) return contains(example.text, trimmed(text));
  return std::ranges::any_of(example.chat.messages, [&](const ChatMessage& message) {
    return repeats(message.content, text) || repeats(message.reasoning, text);
  });
}

constexpr std::string_view kOfThePrompt = "belongs to the prompt, and there is no telling where";

bool names_medium(std::string_view name) {
  return is_one_of(name, {"image", "images", "audio", "audios", "video", "videos"});
}

// Of several columns of choices, the second is the one to look for, since "A" alone may be an
// answer.
bool belongs_to_prompt(std::string_view name) {
  return is_one_of(name,
                   {"context", "input", "passage", "history", "documents", "choices", "options",
                    "opb", "option_b", "optionb", "choice_b", "option2", "choice2"}) ||
         name == "B";
}

bool names_reasoning(std::string_view name) {
  const size_t cut = name.rfind('_');
  return is_one_of(name,
                   {"reasoning_content", "reasoning_trace", "chain_of_thought", "rationale"}) ||
         is_one_of(name.substr(cut == name.npos ? 0 : cut + 1), {"reasoning", "thinking", "cot"});
}

// Why the field matters, or nothing.
std::string_view meaning_beside_ids(std::string_view name, const Value& value, size_t ids) {
  const bool is_harmless =
      is_one_of(name, {"token_type_ids", "special_tokens_mask", "offset_mapping", "word_ids"});
  const jinja::Collection* list = value.as_list();
  const bool marks_each = list && list->values.size() == ids && list->values[0].is_number();
  return marks_each && !is_harmless ? "has a number for each id, and is no mask that is read" : "";
}

std::string_view meaning_beside_words(std::string_view name, const Value& value,
                                      const WrittenExample& example) {
  const auto is_ignored_label = [](const Value& label) { return label == int64_t{-100}; };
  const auto is_mask = [&](const char* mask) { return same_name(name, mask); };
  if (value.as_list() && (std::ranges::any_of(kMaskFields, is_mask) ||
                          std::ranges::any_of(value.as_list()->values, is_ignored_label))) {
    return "marks ids, and the row has no \"input_ids\"";
  }
  if (names_medium(name)) return "is not text";

  const std::vector<ChatMessage>& messages = example.chat.messages;
  const bool is_text = example.form == Form::kText;
  const bool has_question = std::ranges::count(messages, "user", &ChatMessage::role) > 0;
  const bool is_answered = !messages.empty() && messages.back().is_answer();
  std::string_view meaning;
  if (is_one_of(name, {"completion", "output", "response", "solution", "answer", "chosen"})) {
    if (!is_answered) meaning = "holds an answer that the example lacks";
  } else if (is_one_of(name, {"prompt", "instruction", "question", "query", "problem"})) {
    if (!is_text && !has_question) meaning = "holds a prompt that the example lacks";
  } else if (is_text) {
    if (same_name(name, "parent_id")) return "makes the text one message of a tree";
    if (holds_messages(value)) meaning = "holds a chat that the text lacks";
  } else if (belongs_to_prompt(name)) {
    meaning = kOfThePrompt;
  } else if (names_reasoning(name) || same_name(name, "tool_calls")) {
    if (!is_setting(value)) meaning = "belongs to an answer, and there is no telling where";
  }
  return meaning.empty() || is_repeated(value, example) ? "" : meaning;
}

}  // namespace

void refuse_preferences(const Fields& row, Form form, std::span<const std::string> keys,
                        const DataConfig& config) {
  const ExampleRules& rules = config.examples;
  if (rules.completion_key.empty() && rules.messages_key.empty() && config.json_key == "text") {
    for (const std::string& key : row.names(/*with_empty=*/false)) {
      if (!same_name(std::string_view(key).substr(0, 8), "rejected")) continue;
      // A number is a score, or says whether this very answer was rejected.
      const auto number = number_in(row.peek(key));
      if (number && (number == 0 || !same_name(key, "rejected"))) continue;
      refuse_preference(
          key,
          "name their field, as in --completion-key chosen. If it means something else, add "
          "--ignore-fields " +
              shell_quoted(key));
    }
    if (row.has_value("completions") && row.has_value("labels"))
      refuse_preference("completions", "write each as a \"prompt\" and a \"completion\"");
  }
  if (form == Form::kText) return;  // Its label is a class.
  for (const std::string key : {"label", "kto_tag"}) {
    if (has_name(keys, key) || !says_bad(row.peek(key))) continue;
    refuse_preference(
        key,
        "keep the rows where it is true. If it means something else, add --ignore-fields " + key);
  }
}

void refuse_unread_prompt_fields(const Fields& row, const WrittenExample& asked) {
  row.each_untaken([&](const std::string& name, const Value& cell) {
    if (names_medium(name)) refuse_unusable(name, "is not text");
    if (belongs_to_prompt(name) && !is_repeated(decoded_cell(cell), asked))
      refuse_unusable(name, kOfThePrompt);
  });
}

void refuse_unread_fields(const Fields& row, const WrittenExample& example) {
  const bool has_ids = example.form == Form::kIds;
  const size_t ids = has_ids ? decoded_cell(row.peek("input_ids")).as_list()->values.size() : 0;
  row.each_untaken([&](const std::string& name, const Value& cell) {
    const Value value = decoded_cell(cell);
    if (value.as_collection() && !value.truthy()) return;
    const std::string_view meaning =
        has_ids ? meaning_beside_ids(name, value, ids) : meaning_beside_words(name, value, example);
    if (!meaning.empty()) refuse_unusable(name, meaning);
  });
}

}  // namespace megalith
