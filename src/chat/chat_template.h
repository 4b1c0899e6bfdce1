// A model's chat template, and what is known about its output.
#pragma once

#include <ctime>
#include <map>
#include <set>

#include "chat/chat.h"
#include "chat/jinja/template.h"
#include "chat/source.h"

namespace megalith {

struct ChatOptions {
  jinja::Value variables;           // A dict of defaults for variables that a chat does not set.
  std::optional<std::time_t> now;   // If not given, the time of each rendering.
  std::vector<int32_t> end_tokens;  // The model's.
};

// What a span of a rendered chat came from.
struct Origin {
  static constexpr int64_t kNoMessage = -1;
  // Call k has its name in kCalls + 2k, and its arguments in the next.
  enum Part : int64_t { kOther, kContent, kReasoning, kRequiredField, kTools, kDocuments, kCalls };
  static constexpr int kPartBits = 28;

  int64_t message = kNoMessage, part = kOther;

  int64_t source() const { return message * (int64_t{1} << kPartBits) + part; }
  static Origin of(const jinja::Span& span) {
    return {span.source >> kPartBits, span.source & ((1 << kPartBits) - 1)};
  }
};

// Properties of a template, found by rendering short probe chats.
struct TemplateTraits {
  std::string header;             // What follows the question in a prompt.
  std::string generation_prompt;  // The end of `header`, which add_generation_prompt adds.
  bool heeds_generation_prompt = false;
  std::optional<int32_t> answer_end;  // The token that ends an answer.
  std::vector<int32_t> stop_ids;  // `answer_end`, and the tokens that end a document and a call.

  // Spellings of special tokens.
  std::string answer_end_text;
  std::set<std::string> own_marks;   // Those that the template may write.
  std::set<std::string> turn_marks;  // Those around plain turns.
  std::set<std::string> guarded;     // Those that stay text inside a message.

  std::string reasoning_key;        // The field that it reads reasoning from, if any.
  bool reasons_in_content = false;  // If there is none, whether it handles <think> in the content.
  bool wants_arguments_text = false;       // It takes a call's arguments only as a string of JSON.
  bool wraps_results = false;              // It wraps tool results in <tool_response>.
  bool takes_objects = false;              // A tool's result need not be a string.
  std::set<std::string> roles_with_parts;  // Whose content may be a list of parts.
};

// Renders chats with one Jinja template. It is thread-safe.
class ChatTemplate {
 public:
  // Refuses a template that it cannot follow. The tokenizer is not kept.
  ChatTemplate(const Tokenizer& tokenizer, const SideFiles& side, const std::string& text,
               const std::string& origin, ChatOptions options);

  // The values that the template sees, with the Origin of every string. `chat` must outlive the
  // variables.
  jinja::Value message_value(const ChatMessage& message, int64_t index) const;
  jinja::Variables variables_of(const Chat& chat) const;
  // With the reasoning in front, if that is where the template expects it.
  std::string content_of(const ChatMessage& message) const;

  jinja::Text render(std::span<const jinja::Value> messages, jinja::Variables variables,
                     bool add_generation_prompt) const;
  jinja::Text render(const Chat& chat, bool add_generation_prompt) const;

  const TemplateTraits& traits() const { return traits_; }
  const std::string& origin() const { return origin_; }

 private:
  friend class TemplateProbe;

  std::string origin_;
  jinja::Template program_;
  ChatOptions options_;
  std::map<std::string, jinja::Text> tokens_;  // bos_token and the like.
  TemplateTraits traits_;
};

}  // namespace megalith
