#include "data/examples/encoder.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/strings.h"
#include "data/examples/forms/version1.h"
#include "io/digest.h"

namespace megalith {
namespace {

size_t shared_start(const std::vector<int32_t>& a, const std::vector<int32_t>& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

// Local noon on `date`, or today. Templates need no finer time.
std::time_t noon_of(const std::string& date) {
  const std::time_t now = std::time(nullptr);
  std::tm day{};
  localtime_r(&now, &day);
  if (const char* end = date.empty() ? "" : strptime(date.c_str(), "%Y-%m-%d", &day); !end || *end)
    refuse("--chat-template-date {} is no date; write it like 2025-06-30", date);
  std::tm noon{.tm_hour = 12, .tm_mday = day.tm_mday, .tm_mon = day.tm_mon, .tm_year = day.tm_year};
  return std::mktime(&noon);
}

// A prompt that the chat template has already rendered must contain the rest of the row.
void require_all_rendered(const Chat& chat, const ChatMessage& prompt) {
  const auto refuse_beside = [](std::string_view what) {
    refuse(
        "the prompt is in the chat format already, and {} cannot be added to it; write the prompt "
        "without the format's marks, or leave that field out with --ignore-fields",
        what);
  };
  for (const ChatMessage& message : chat.messages) {
    if (!message.reasoning.empty()) refuse_beside('"' + message.reasoning_key + '"');
    if (message.tool_calls.truthy()) refuse_beside("\"tool_calls\"");
    if (&message != &chat.messages.back() && !contains(prompt.content, trimmed(message.content)))
      refuse_beside(message.role == "system" ? "\"system\"" : "a further turn");
  }
  if (!chat.messages.back().is_answer()) refuse_beside("a further turn");
  if (chat.variables.find("documents")) refuse_beside("\"documents\"");
  const jinja::Value* tools = chat.variables.find("tools");
  for (const jinja::Value& tool :
       tools && tools->as_list() ? tools->elements() : std::vector<jinja::Value>()) {
    const jinja::Value* function = tool.as_dict() ? tool.as_dict()->find("function") : nullptr;
    const jinja::Collection* body = (function ? *function : tool).as_dict();
    const jinja::Value* name = body ? body->find("name") : nullptr;
    if (!name || !name->as_text() || !contains(prompt.content, name->text().bytes))
      refuse_beside("\"tools\"");
  }
}

void require_plain(const Chat& chat) {
  std::string field = chat.variables.find("tools")       ? "tools"
                      : chat.variables.find("documents") ? "documents"
                                                         : "";
  for (const ChatMessage& message : chat.messages) {
    if (!message.reasoning.empty() && message.weight > 0) field = message.reasoning_key;
    if (!message.required_field().empty()) field = message.required_field();
    if (message.tool_calls.truthy()) field = "tool_calls";
  }
  if (field.empty()) return;
  refuse(
      "\"{}\" takes a chat template to write it, and there is none; name one with "
      "--chat-template{}",
      field, field == "tool_calls" ? "" : ", or do without it by --ignore-fields " + field);
}

}  // namespace

ExampleEncoder::ExampleEncoder(const Tokenizer* tokenizer, const ExampleRules& rules,
                               std::span<const int32_t> models_end_tokens)
    : tokenizer_(tokenizer), counts_all_(rules.train_on_prompt), is_version1_(rules.version == 1) {
  if (!tokenizer) return;
  end_ = tokenizer->end_of_document();
  if (!end_ && !models_end_tokens.empty()) end_ = models_end_tokens[0];
  const ChatOptions options{.variables = parse_template_variables(rules.template_variables),
                            .now = now_ = noon_of(rules.template_date),
                            .end_tokens = {models_end_tokens.begin(), models_end_tokens.end()}};
  try {
    if (rules.chat_template != "none")
      chat_ = ChatFormat::open(*tokenizer, rules.chat_template, options);
  } catch (const Error& error) {
    if (!rules.chat_template.empty()) throw;
    bad_template_ = error;
  }
  if (!chat_ && !bad_template_ && !rules.template_variables.empty())
    refuse("--chat-template-kwargs needs a chat template; name one with --chat-template");
  // Use the tokenizer and EOS that get saved, since a resumed run must produce the same ids.
  if (chat_) tokenizer_ = &chat_->tokenizer();
  if (chat_ && !rules.chat_template.empty() && !chat_->stop_ids().empty() &&
      (is_version1_ || !chat_->mentions("eos_token"))) {
    end_ = chat_->stop_ids()[0];
  }
  verbatim_.emplace(*tokenizer_, /*split_special_tokens=*/is_version1_);
}

void ExampleEncoder::require_format() const {
  if (bad_template_) throw *bad_template_;
}

std::string ExampleEncoder::describe() const {
  return chat_
             ? chat_->describe()
             : "plain: the prompt, a line break, the answer, the end token; --chat-template names "
               "a chat format";
}

std::string ExampleEncoder::identity() const {
  if (!tokenizer_) return "";
  Hasher hasher;
  const auto add = [&](std::string_view bytes) {
    hasher.add(fmt::format("{} ", bytes.size()));
    hasher.add(bytes);
  };
  for (const auto& [name, bytes] : chat_ ? chat_->files() : tokenizer_->files()) add(bytes);
  add(fmt::format("{} {} {}", end_.value_or(-1), chat_.has_value(), bad_template_.has_value()));
  if (chat_ && chat_->mentions("strftime_now")) add(fmt::format("{:%F}", fmt::localtime(now_)));
  if (chat_) {
    for (const std::string& mark : chat_->chat_template().traits().guarded) add(mark);
  }
  // The model type, which is in none of those files, can change how spaces are tokenised.
  std::vector<int32_t> ids;
  tokenizer_->encode_marked(" a  1 </s> b</s>c", {}, ids);
  add(as_chars(std::span(ids)));
  return hasher.digest().xxh3;
}

void ExampleEncoder::append(std::string_view text, size_t counted, float weight,
                            std::optional<int32_t> end, WeightedIds& sequence) const {
  const auto ids_of = [&](std::string_view part) {
    if (!sequence.ids.empty()) return verbatim_->encode(part);
    std::vector<int32_t> ids = verbatim_->encode_prompt(part);
    // Some tokenizers append EOS to every text.
    if (ids.size() > 1 && ids.back() == end_ && !verbatim_->ends_with_special(part)) ids.pop_back();
    return ids;
  };
  std::vector<int32_t> ids = ids_of(text);
  const size_t uncounted = shared_start(ids, ids_of(text.substr(0, counted)));
  const std::string_view said = trimmed(text.substr(counted));
  if (end && !(verbatim_->ends_with_special(said) &&
               said.ends_with(trimmed(tokenizer_->decode({&*end, 1}))))) {
    ids.push_back(*end);
  }
  sequence.weights.resize(sequence.ids.size() + uncounted, 0);
  sequence.ids.insert(sequence.ids.end(), ids.begin(), ids.end());
  sequence.weights.resize(sequence.ids.size(), weight);
}

// In the plain layout a newline separates two messages, unless white space or a special token
// already does.
void ExampleEncoder::add_break(std::string& text, std::string_view before,
                               std::string_view next) const {
  const auto is_space = [](char c) { return c == ' ' || c == '\n' || c == '\t'; };
  if (before.empty() || is_space(before.back()) || (!next.empty() && is_space(next[0]))) return;
  if (!verbatim_->ends_with_special(before) && !verbatim_->starts_with_special(next)) text += '\n';
}

// Each answer is tokenised together with what leads up to it, as it would be in one text.
WeightedIds ExampleEncoder::encode_plainly(const Chat& chat) const {
  require_plain(chat);
  WeightedIds sequence;
  std::string text;
  std::string_view counted_before;  // A turn that has left `text` with no end token after it.
  for (const ChatMessage& message : chat.messages) {
    add_break(text, text.empty() ? counted_before : text, message.content);
    const size_t start = text.size();
    text += message.content;
    if (!message.is_answer() && message.weight == 0) continue;
    append(std::exchange(text, ""), start, message.weight,
           message.is_answer() ? end_ : std::nullopt, sequence);
    counted_before = message.is_answer() ? std::string_view() : message.content;
  }
  return sequence;
}

const ChatMessage* ExampleEncoder::rendered_prompt(const WrittenExample& example) const {
  if (!chat_ || !example.has_text_prompt) return nullptr;
  const std::vector<ChatMessage>& messages = example.chat.messages;
  const auto prompt = std::ranges::find_if(messages, [&](const ChatMessage& message) {
    return message.role == "user" && chat_->is_rendered(message.content, messages.back().content);
  });
  return prompt == messages.end() ? nullptr : &*prompt;
}

std::vector<WeightedIds> ExampleEncoder::encode_words(const WrittenExample& example) const {
  if (!tokenizer_) {
    refuse(
        "this is text, and no tokenizer was named; give --tokenizer-model, or --tokenizer-type "
        "bytes");
  }
  const std::vector<ChatMessage>& messages = example.chat.messages;
  WeightedIds sequence;
  if (example.form == Form::kText) {
    if (!example.text.empty()) append(example.text, example.uncounted_bytes, 1, end_, sequence);
  } else if (const ChatMessage* prompt = rendered_prompt(example)) {
    require_all_rendered(example.chat, *prompt);
    const auto answer_end = chat_->chat_template().traits().answer_end;
    append(prompt->content + messages.back().content, prompt->content.size(),
           messages.back().weight, answer_end ? answer_end : end_, sequence);
  } else if (!chat_) {
    sequence = encode_plainly(example.chat);
  } else if (!messages.empty()) {
    if (!is_version1_) return chat_->encode(example.chat);
    sequence = encode_version1_chat(*chat_, example);
  }
  return {std::move(sequence)};
}

std::vector<Example> ExampleEncoder::encode(WrittenExample example) const {
  std::vector<Example> examples = std::move(example.ready);
  if (example.form != Form::kIds) {
    for (ChatMessage& message : example.chat.messages) {
      const bool is_last = &message == &example.chat.messages.back() && !is_version1_;
      if (counts_all_ && (message.is_answer() || is_last)) message.weight = 1;
    }
    for (WeightedIds& sequence : encode_words(example)) examples.push_back({std::move(sequence)});
    for (size_t k = 0; counts_all_ && k < examples.size(); ++k) {
      // A prefix that several sequences of one chat share counts in the loss only once.
      const size_t shared = k == 0 ? 0 : shared_start(examples[k].ids, examples[k - 1].ids);
      std::fill(examples[k].weights.begin() + int64_t(shared), examples[k].weights.end(), 1);
    }
  }
  // Text with special tokens inside is a rendered chat, or the like.
  if (example.form == Form::kText && example.uncounted_bytes == 0) {
    const std::vector<int32_t>& ids = examples[0].ids;
    examples[0].divisible = !verbatim_->has_special(example.text) || ids.size() < 3 ||
                            std::none_of(ids.begin() + 1, ids.end() - 1, [&](int32_t id) {
                              return id != end_ && tokenizer_->is_special(id);
                            });
  }
  for (Example& each : examples) {
    for (float& weight : each.weights) weight *= example.weight;
  }
  return examples;
}

std::vector<int32_t> ExampleEncoder::encode_prompt(const WrittenExample& asked) const {
  const std::vector<ChatMessage>& messages = asked.chat.messages;
  if (asked.form == Form::kText) {
    std::vector<int32_t> ids = verbatim_->encode_prompt(asked.text);
    if (ids.size() > 1 && ids.back() == end_ && !verbatim_->ends_with_special(asked.text))
      ids.pop_back();
    return ids;
  }
  if (!chat_)
    refuse("the prompt is a chat, and there is no chat template; name one with --chat-template");
  const bool is_rendered = messages.size() == 1 && asked.chat.variables.keys.empty() &&
                           chat_->is_rendered(messages[0].content, "");
  return is_rendered ? verbatim_->encode_prompt(messages[0].content) : chat_->prompt(asked.chat);
}

std::string ExampleEncoder::prompt_of(const WrittenExample& example) const {
  std::string prompt;
  if (!tokenizer_ || rendered_prompt(example)) return prompt;
  for (const ChatMessage& message : example.chat.messages) {
    if (chat_ && message.role == "user") return message.content;
    if (chat_) continue;
    add_break(prompt, prompt, message.content);
    if (message.is_answer()) break;
    prompt += message.content;
  }
  return prompt;
}

std::vector<std::string> ExampleEncoder::unused_fields(const Chat& chat) const {
  std::vector<std::string> unused;
  const auto add = [&](const jinja::Collection& fields, std::string_view owner) {
    for (const std::string& name : fields.keys) {
      if (!chat_ || !chat_->mentions(name)) unused.push_back(fmt::format("{}.{}", owner, name));
    }
  };
  add(chat.variables, "chat_template_kwargs");
  for (const ChatMessage& message : chat.messages) add(message.others, "message");
  return unused;
}

}  // namespace megalith
