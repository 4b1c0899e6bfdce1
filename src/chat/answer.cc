#include "chat/answer.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace megalith {
namespace {

using jinja::Text;

// The state of a turn's <think> block. A turn has at most one.
enum class Thinking { kNotBegun, kOpen, kClosed, kMuddled };

Thinking thinking_after(std::string_view text, Thinking state = Thinking::kNotBegun) {
  for (size_t at = 0; (at = text.find('<', at)) != text.npos; ++at) {
    if (text.substr(at).starts_with(kThinkOpen))
      state = state == Thinking::kNotBegun ? Thinking::kOpen : Thinking::kMuddled;
    if (text.substr(at).starts_with(kThinkClose))
      state = state < Thinking::kClosed ? Thinking::kClosed : Thinking::kMuddled;
  }
  return state;
}

bool only_think_tags(std::string_view text) {
  for (const std::string_view tag : {kThinkOpen, kThinkClose}) {
    if (text = trimmed(text); text.starts_with(tag)) text.remove_prefix(tag.size());
  }
  return trimmed(text).empty();
}

size_t start_of(const Text& text, size_t message, size_t from) {
  const auto span = std::ranges::find(text.spans, int64_t(message),
                                      [](const auto& each) { return Origin::of(each).message; });
  return span == text.spans.end() ? from : std::max(from, span->begin);
}

// The lengths of the longest prefixes of two texts that are equal except for white space, and that
// end between tags. For "<bot> <think>" and "<bot></think>" they are 5 and 5, although a "<"
// follows in both.
std::pair<size_t, size_t> agreement(std::string_view a, std::string_view b) {
  std::pair<size_t, size_t> agreed;
  for (size_t i = 0, j = 0;;) {
    const size_t space = jinja::after_space(a.substr(i));
    const size_t other = jinja::after_space(b.substr(j));
    if (i + space == a.size()) return {a.size(), space > 0 ? j + other : j};
    if (space > 0 && other > 0) agreed = {i + space, j + other};
    i += space, j += other;
    if (j == b.size() || a[i] != b[j]) return agreed;
    ++i, ++j;
    if (a[i - 1] == '>' || a[i - 1] == ']') agreed = {i, j};
  }
}

[[noreturn]] void refuse_mismatch(const Rendering& rendering, std::string_view header,
                                  std::string_view written) {
  refuse(
      "{} ends a prompt with \"{:.80}\" and begins this answer with \"{:.80}\", so the model could "
      "never write it; set \"enable_thinking\" to suit the answer, in the row's "
      "\"chat_template_kwargs\" or with --chat-template-kwargs, or name another --chat-template",
      rendering.chat_template.origin(), on_one_line(std::string(header)),
      on_one_line(std::string(written)));
}

// A template may render a chat differently once the answer is added: Mistral's drops the system
// message, and DeepSeek-R1's the <think> of its prompt. The prompt is then kept, and the answer is
// taken from `whole`.
Text joined(const Rendering& rendering, const Text& prompt, const Text& whole, size_t message) {
  const size_t from = end_of_context(whole, message);
  const auto header = std::string_view(prompt.bytes).substr(end_of_context(prompt, message));
  const auto written = std::string_view(whole.bytes).substr(from);
  const auto [in_header, in_written] = agreement(header, written);
  const size_t begin = from + in_written;
  const Text answer = whole.slice(begin, whole.bytes.size());
  // The text that the template writes here only in the prompt, and only before the answer.
  const std::string_view prompt_only = header.substr(in_header);
  const std::string_view answer_only =
      written.substr(in_written, start_of(whole, message, begin) - begin);

  Text text = prompt;
  if (!prompt_only.empty()) {
    const Thinking thinking = thinking_after(answer.bytes, thinking_after(header));
    // Gemma 4's prompts end with an empty thought, which its template writes before no tool call.
    const bool thought_nothing = trimmed(prompt_only) == "<|channel>thought\n<channel|>" &&
                                 !contains(answer.bytes, "<|channel>");
    if (!(thought_nothing || only_think_tags(answer_only)) || thinking == Thinking::kMuddled)
      refuse_mismatch(rendering, header, written);
    // An answer with no reasoning must first close the block that the prompt opened.
    if (thinking == Thinking::kOpen) text.bytes += fmt::format("\n{}\n\n", kThinkClose);
  }
  text.append(answer);
  return text;
}

// A chat that opens with an answer has no prompt but what the template writes before it.
Text opening_of(const Rendering& rendering, const Text& whole, size_t message) {
  const std::string& header = rendering.chat_template.traits().generation_prompt;
  const size_t content = start_of(whole, message, 0);
  const size_t at = std::string_view(whole.bytes).substr(0, content).rfind(header);
  return whole.slice(0, at == std::string::npos ? content : at + header.size());
}

// The offset after the token that ends an answer or, if tool calls end differently, after the last
// special token.
size_t end_of_answer(const Rendering& rendering, const Text& text, size_t message, size_t begin) {
  const TemplateTraits& traits = rendering.chat_template.traits();
  size_t end = begin;
  for (auto span = text.spans.rbegin(); span != text.spans.rend() && span->end > end; ++span) {
    if (Origin::of(*span).message == int64_t(message)) end = span->end;
  }
  const std::string_view tail = std::string_view(text.bytes).substr(end);
  if (const size_t at = tail.find(traits.answer_end_text); traits.answer_end && at != tail.npos)
    return end + at + traits.answer_end_text.size();
  if (!rendering.chat.messages[message].tool_calls.truthy()) return end;
  size_t length = 0;
  for (const std::string& mark : traits.own_marks) {
    if (const size_t at = tail.rfind(mark); at != tail.npos)
      length = std::max(length, at + mark.size());
  }
  return end + (length > 0 ? length : jinja::before_space(tail));
}

}  // namespace

Passage last_answer(const Rendering& rendering, std::span<const size_t> indices,
                    size_t unchecked) try {
  const size_t message = indices.back();
  const std::span<const size_t> context = indices.first(indices.size() - 1);
  Text prompt;
  if (!context.empty()) {
    prompt = rendering.render(context, /*add_generation_prompt=*/true);
    require_context(rendering, prompt, context, unchecked);
  }
  Text text = render_whole_answer(rendering, indices);
  if (context.empty()) {
    require_context(rendering, text, context, 0);
    prompt = opening_of(rendering, text, message);
  }
  if (!text.bytes.starts_with(prompt.bytes)) text = joined(rendering, prompt, text, message);

  // Reasoning must not follow a block that the template has closed.
  const size_t from = end_of_context(text, message), start = start_of(text, message, from);
  const auto before = std::string_view(text.bytes).substr(from, start - from);
  const auto content = std::string_view(text.bytes).substr(start);
  if (thinking_after(before) == Thinking::kClosed && trimmed(content).starts_with(kThinkOpen))
    refuse_mismatch(rendering, before, content);
  const size_t begin = prompt.bytes.size(), end = end_of_answer(rendering, text, message, begin);
  return {std::move(text), {{begin, end, rendering.chat.messages[message].weight}}};
} catch (const jinja::Stop&) {
  refuse("a chat is larger than 64 MiB; shorten it");
}

}  // namespace megalith
