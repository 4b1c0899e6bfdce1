#include "chat/tool_calls.h"

#include <gmock/gmock.h>

#include "chat/jinja/json.h"

namespace megalith {
namespace {

using enum CallSyntax;

// The content, and then each call. The answer arrives byte by byte.
std::string parsed(CallSyntax syntax, std::string_view answer, bool is_thinking = false) {
  const jinja::Value tools = jinja::from_json(
      R"([{"function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}])",
      "tools");
  ToolCallParser parser(syntax, tools, is_thinking);
  std::string text;
  for (const char byte : answer) text += parser.add({&byte, 1});
  const auto [content, calls] = parser.finish();
  text += content;
  for (const ToolCall& call : calls) text += "|" + call.name + call.arguments;
  return text;
}

TEST(ToolCalls, EachSyntaxGivesTheSameCalls) {
  const std::string arguments = R"({"s": "1", "l": [2.50, {"k": "a,)}"}], "b": true})";
  const std::string first = R"({"name": "f", "arguments": )" + arguments + "}",
                    second = R"({"name": "f"})";
  for (
      const auto& [syntax, answer] : std::vector<std::pair<CallSyntax, std::string>>{
          {kHermes,
           fmt::format("<tool_call>\n{}\n</tool_call>\n<tool_call>{}</tool_call>", first, second)},
          {kGranite, fmt::format("<|tool_call|>[{}, {}]", first, second)},
          {kMistralList, fmt::format("[TOOL_CALLS] [{}, {}]", first, second)},
          {kLlama, fmt::format("<|python_tag|>{}; {}", first, second)},
          {kMistral, "[TOOL_CALLS]f[CALL_ID]abc[ARGS]" + arguments + "[TOOL_CALLS]f[ARGS]{}"},
          {kQwenXml,
           "<tool_call>\n<function=f>\n<parameter=s>\n1\n</parameter>\n<parameter=l>\n[2.50, "
           "{\"k\": \"a,)}\"}]\n"
           "</parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</"
           "tool_call><tool_call><function=f></function>"},
          {kGemma,
           R"(<|tool_call>call:f{s:<|"|>1<|"|>,l:[2.50,{k:<|"|>a,)}<|"|>}],b:true}<tool_call|><|tool_call>call:f{})"},
          {kOlmo, R"x(<function_calls>f(s="1", l=[2.50, {"k": "a,)}"}], b=true))x"
                  "\nf()</function_calls>"}}) {
    EXPECT_EQ(parsed(syntax, answer), R"(|f{"s": "1", "l": [2.5, {"k": "a,)}"}], "b": true}|f{})")
        << answer;
  }
}

TEST(ToolCalls, WhatIsNoWholeCallStaysContent) {
  for (const char* answer : {"a < b <tool ", " \n", "So <tool_call>{\"name\": \"f\", \"argu",
                             "<tool_call>[]", "<think><tool_call>{\"name\": \"f\"}</think> No."})
    EXPECT_EQ(parsed(kHermes, answer), answer);
  for (const char* answer : {R"({"name": "Ann"})", R"(Use {"name": "f"})"})
    EXPECT_EQ(parsed(kLlama, answer), answer);
}

TEST(ToolCalls, ThoughtsAndWordsComeBeforeTheCalls) {
  EXPECT_EQ(parsed(kHermes,
                   "<tool_call>?</think>\nOK\n\n<tool_call>{\"name\": \"f\"}</tool_call>\n", true),
            "<tool_call>?</think>\nOK|f{}");
}

}  // namespace
}  // namespace megalith
