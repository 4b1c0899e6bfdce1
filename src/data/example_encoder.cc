#include "data/example_encoder.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"

namespace megalith {
namespace {

bool is_answer(const ChatMessage& message) { return message.role == "assistant"; }

size_t shared_start(const std::vector<int32_t>& a, const std::vector<int32_t>& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

// In the plain layout a line break parts two messages, unless they bring their own white space.
void add_break(std::string& text, std::string_view next) {
  const auto is_space = [](char c) { return c == ' ' || c == '\n' || c == '\t'; };
  if (!text.empty() && !is_space(text.back()) && (next.empty() || !is_space(next[0]))) text += '\n';
}

}  // namespace

ExampleEncoder::ExampleEncoder(const Tokenizer* tokenizer, const ExampleRules& rules,
                               std::span<const int32_t> models_end_tokens)
    : tokenizer_(tokenizer), counts_all_(rules.train_on_prompt) {
  if (!tokenizer) return;
  end_ = tokenizer->end_of_document();
  if (!end_ && !models_end_tokens.empty()) end_ = models_end_tokens[0];
  if (end_ && tokenizer->is_special(*end_)) end_text_ = tokenizer->decode({&*end_, 1});
  if (rules.chat_template == "none") return;
  try {
    chat_ = ChatFormat::open(*tokenizer, rules.chat_template);
  } catch (const Error& error) {
    if (!rules.chat_template.empty()) throw;
    bad_template_ = error;
  }
  // That is the saved tokenizer's end, and a resumed run must find the same ids.
  if (chat_ && !rules.chat_template.empty()) end_ = chat_->stop_ids().at(0);
}

bool ExampleEncoder::spells_end(const WrittenExample& example) const {
  const auto spells = [&](const std::string& text) { return contains(text, end_text_); };
  return !end_text_.empty() &&
         (spells(example.text) ||
          std::ranges::any_of(example.messages, spells, &ChatMessage::content));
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

// Each answer is tokenised together with what leads up to it, as it would be in one text.
MarkedTokens ExampleEncoder::encode_plainly(std::span<const ChatMessage> messages) const {
  MarkedTokens marked;
  const auto ids_of = [&](const std::string& text) {
    std::vector<int32_t> ids;
    if (!marked.ids.empty()) return tokenizer_->encode_plain(text, ids), ids;
    ids = tokenizer_->encode_plain_prompt(text);
    // Some tokenizers end every text by themselves.
    if (ids.size() > 1 && ids.back() == end_) ids.pop_back();
    return ids;
  };
  std::string prompt;
  for (const ChatMessage& message : messages) {
    add_break(prompt, message.content);
    if (!is_answer(message)) {
      prompt += message.content;
      continue;
    }
    std::vector<int32_t> ids = ids_of(prompt + message.content);
    const size_t uncounted = shared_start(ids, ids_of(std::exchange(prompt, "")));
    if (end_) ids.push_back(*end_);
    marked.is_answer.resize(marked.ids.size() + uncounted, false);
    marked.ids.insert(marked.ids.end(), ids.begin(), ids.end());
    marked.is_answer.resize(marked.ids.size(), true);
  }
  return marked;
}

LabelledIds ExampleEncoder::encode(const WrittenExample& example) const {
  if (example.form == Form::kIds) return example.tokens;
  if (!tokenizer_) {
    refuse(
        "this is text, and no tokenizer was named; give --tokenizer-model, or --tokenizer-type "
        "bytes");
  }
  const std::span<const ChatMessage> messages = example.messages;
  MarkedTokens marked;
  if (example.form == Form::kText) {
    if (!example.text.empty()) marked = encode_plainly({{ChatMessage{"assistant", example.text}}});
  } else if (!messages.empty()) {
    marked = chat_ ? chat_->encode(messages) : encode_plainly(messages);
  }
  if (const auto prompt = messages.first(example.prompt_messages);
      std::ranges::any_of(prompt, is_answer)) {
    const auto earlier = chat_ ? chat_->prompt(prompt) : encode_plainly(prompt).ids;
    std::fill_n(marked.is_answer.begin(), shared_start(marked.ids, earlier), false);
  }
  LabelledIds tokens{marked.ids, marked.ids};
  for (size_t i = 0; i < marked.ids.size(); ++i) {
    if (!marked.is_answer[i] && !counts_all_) tokens.labels[i] = kIgnoredLabel;
  }
  return tokens;
}

std::string ExampleEncoder::prompt_of(const WrittenExample& example) const {
  std::string prompt;
  for (const ChatMessage& message : example.messages) {
    if (chat_ && message.role == "user") return message.content;
    if (chat_) continue;
    add_break(prompt, message.content);
    if (is_answer(message)) break;
    prompt += message.content;
  }
  return prompt;
}

}  // namespace megalith
