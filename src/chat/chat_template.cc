#include "chat/chat_template.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "chat/jinja/json.h"
#include "chat/probe.h"

namespace megalith {
namespace {

using jinja::Collection;
using jinja::given_by;
using jinja::Text;
using jinja::Value;

// Limits on a template's output, since all of it is tokenised, and parts of it again for each
// answer.
constexpr size_t kMostOwnBytes = 1 << 20, kMostRepeats = 16;

// Templates build special tokens such as <|user|> from a known role. Any other role is treated as
// text, like content.
Value role_value(const std::string& role, int64_t source) {
  static const Text kRoles[] = {{"system"}, {"user"},    {"assistant"}, {"developer"},
                                {"tool"},   {"ipython"}, {"function"},  {"observation"}};
  const auto* usual = std::ranges::find(kRoles, role, &Text::bytes);
  return usual != std::end(kRoles) ? Value::borrowing(*usual) : given_by(role, source);
}

Value calls_value(const Collection& calls, int64_t message, bool arguments_as_text) {
  Collection all;
  for (const Value& call : calls.values) {
    const int64_t part = Origin::kCalls + 2 * std::ssize(all.values);
    const Collection& function = *call.as_dict()->find("function")->as_dict();
    const Value& arguments = *function.find("arguments");
    const Value whole = given_by(call, Origin{message}.source());
    Collection& inner = *whole.as_dict()->find("function")->as_collection();
    inner.set("name", given_by(*function.find("name"), Origin{message, part}.source()));
    inner.set("arguments", given_by(arguments_as_text ? jinja::to_json(arguments) : arguments,
                                    Origin{message, part + 1}.source()));
    all.add(whole);
  }
  return all;
}

[[noreturn]] void refuse_size() { refuse("a chat is larger than 64 MiB; shorten it"); }

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, const SideFiles& side,
                           const std::string& text, const std::string& origin, ChatOptions options)
    : origin_(origin), program_(text, origin), options_(std::move(options)) {
  for (const auto& [name, spelling] : side.roles()) tokens_[name] = {spelling};
  TemplateProbe(*this, tokenizer).study(text, side);
}

std::string ChatTemplate::content_of(const ChatMessage& message) const {
  constexpr std::string_view kOpen = "<tool_response>", kClose = "</tool_response>";
  if (const std::string_view result = trimmed(message.content);
      message.role == "tool" && traits_.wraps_results && result.starts_with(kOpen) &&
      result.ends_with(kClose)) {
    return std::string(
        trimmed(result.substr(kOpen.size(), result.size() - kOpen.size() - kClose.size())));
  }
  if (message.reasoning.empty() || !traits_.reasons_in_content) return message.content;
  return fmt::format("{}\n{}\n{}\n\n{}", kThinkOpen, message.reasoning, kThinkClose,
                     message.content);
}

Value ChatTemplate::message_value(const ChatMessage& message, int64_t index) const try {
  const auto source = [&](Origin::Part part) { return Origin{index, part}.source(); };
  const bool inline_reasoning = !message.reasoning.empty() && traits_.reasons_in_content;
  const bool as_written =
      !message.parts.is_null() && !inline_reasoning &&
      (message.role == "tool" ? traits_.takes_objects
                              : traits_.roles_with_parts.contains(message.role));
  Collection entry{Collection::kDict};
  entry.keys.reserve(2);
  entry.values.reserve(2);
  entry.set("role", role_value(message.role, source(Origin::kOther)));
  entry.set("content", as_written ? given_by(message.parts, source(Origin::kContent))
                                  : given_by(content_of(message), source(Origin::kContent)));
  if (!message.reasoning.empty() && !inline_reasoning) {
    entry.set(traits_.reasoning_key.empty() ? message.reasoning_key : traits_.reasoning_key,
              given_by(message.reasoning, source(Origin::kReasoning)));
  }
  if (const Collection* calls = message.tool_calls.as_list())
    entry.set("tool_calls", calls_value(*calls, index, traits_.wants_arguments_text));
  for (size_t i = 0; i < message.others.keys.size(); ++i) {
    const std::string& name = message.others.keys[i];
    const auto part = name == message.required_field() ? Origin::kRequiredField : Origin::kOther;
    entry.set(name, given_by(message.others.values[i], source(part)));
  }
  if (!message.others.keys.empty()) entry.key_source = source(Origin::kOther);
  return entry;
} catch (const jinja::Stop&) {
  refuse_size();
}

jinja::Variables ChatTemplate::variables_of(const Chat& chat) const try {
  jinja::Variables variables = {{"tools", Value::None{}}, {"documents", Value::None{}}};
  for (const auto& [name, text] : tokens_) variables.emplace_back(name, Value::borrowing(text));
  for (const Collection* given : {options_.variables.as_dict(), &chat.variables}) {
    for (size_t i = 0; given && i < given->keys.size(); ++i) {
      const std::string& name = given->keys[i];
      const Origin origin{.part = name == "tools"       ? Origin::kTools
                                  : name == "documents" ? Origin::kDocuments
                                                        : Origin::kOther};
      std::erase_if(variables, [&](const auto& variable) { return variable.first == name; });
      variables.emplace_back(name, given_by(given->values[i], origin.source()));
    }
  }
  return variables;
} catch (const jinja::Stop&) {
  refuse_size();
}

Text ChatTemplate::render(std::span<const Value> messages, jinja::Variables variables,
                          bool add_generation_prompt) const {
  if (messages.empty()) refuse("a chat has no messages; give it at least one");
  Collection list;
  try {
    list.values.reserve(messages.size());
    for (const Value& message : messages) list.add(message);
  } catch (const jinja::Stop&) {
    refuse_size();
  }
  variables.reserve(2 * variables.size() + 8);  // The template adds its own.
  variables.emplace_back("add_generation_prompt", add_generation_prompt);
  variables.emplace_back("messages", std::move(list));
  size_t most_bytes = kMostOwnBytes;
  for (const auto& [name, value] : variables) most_bytes += kMostRepeats * value.weight();

  Text text = program_.render(std::move(variables), options_.now.value_or(std::time(nullptr)));
  size_t turns = 0;
  for (size_t i = 1; i < text.spans.size(); ++i) {
    const Origin now = Origin::of(text.spans[i]);
    turns += now.part == Origin::kContent && now.message != Origin::of(text.spans[i - 1]).message;
  }
  if (text.bytes.size() > most_bytes || turns > kMostRepeats * messages.size())
    refuse("{} writes far more than the messages hold; name another with --chat-template", origin_);
  return text;
}

Text ChatTemplate::render(const Chat& chat, bool add_generation_prompt) const {
  std::vector<Value> messages;
  messages.reserve(chat.messages.size());
  for (const ChatMessage& message : chat.messages)
    messages.push_back(message_value(message, std::ssize(messages)));
  return render(messages, variables_of(chat), add_generation_prompt);
}

}  // namespace megalith
