// Finds the tool calls in a model's answer. Each family writes them in its own syntax, which its
// chat template shows.
#pragma once

#include <optional>

#include "chat/format.h"

namespace megalith {

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.
};

enum class CallSyntax {
  kHermes,       // <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
  kGranite,      // <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
  kMistralList,  // [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
  kLlama,        // {"name": "f", "parameters": {"x": 1}}, as the whole answer
  kMistral,      // [TOOL_CALLS]f[ARGS]{"x": 1}
  kQwenXml,      // <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
  kGemma,        // <|tool_call>call:f{x:1}<tool_call|>
  kOlmo,         // <function_calls>f(x=1)</function_calls>
};

// Nothing if the template's calls are in none of those syntaxes.
std::optional<CallSyntax> call_syntax_of(const ChatFormat& format);

// How an answer begins if it calls this tool, or any tool if the name is empty.
std::string start_of_call(CallSyntax syntax, const std::string& name);

// Parts an answer, as it grows, into its content and its calls.
class ToolCallParser {
 public:
  // `tools` is the list of schemas. `is_thinking` says that the prompt has opened a <think> block.
  ToolCallParser(CallSyntax syntax, jinja::Value tools, bool is_thinking)
      : syntax_(syntax), tools_(std::move(tools)), is_thinking_(is_thinking) {}

  // Returns the text that is now known to be content.
  std::string add(std::string_view text);

  struct Rest {
    std::string content;
    std::vector<ToolCall> calls;
  };
  // What was held back is all content if any call in it is malformed or cut short.
  Rest finish() const;

 private:
  CallSyntax syntax_;
  jinja::Value tools_;
  std::string held_;
  bool is_thinking_, is_calling_ = false, has_spoken_ = false;
};

}  // namespace megalith
