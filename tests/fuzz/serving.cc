#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/jinja/json.h"
#include "formats/gguf.h"
#include "fuzz/targets.h"
#include "serve/request.h"
#include "tokenizer/bytes.h"
#include "train/metrics/curves.h"

namespace megalith::fuzz {

void api_request(std::string_view input) {
  static const auto tokenizer = [] {
    const auto bytes = make_bytes_tokenizer();
    const fs::path folder =
        folder_of(bytes->files().at("tokenizer.json") +
                      "\n=====\n{{ tools | tojson if tools }}{% for m in messages %}{{ m.role "
                      "}}:{{ m.content }}"
                      "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson "
                      "}}</tool_call>{% endfor %}"
                      "<|endoftext|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}",
                  {"tokenizer.json", "chat_template.jinja"});
    return open_tokenizer({.model = folder});
  }();
  static const ServedModel model{.name = "m",
                                 .tokenizer = *tokenizer,
                                 .chat = ChatFormat::open(*tokenizer, ""),
                                 .vocab = 257,
                                 .context = 4096};
  try {
    const bool is_chat = input.find("\"messages\"") != input.npos;
    const ApiRequest request =
        (is_chat ? read_chat_request : read_completion_request)(input, model);
    MEGALITH_CHECK(request.choices() > 0 && request.choices() <= ApiRequest::kMostChoices);
    for (const std::vector<int32_t>& ids : request.prompts)
      MEGALITH_CHECK(std::ranges::min(ids) >= 0 && std::ranges::max(ids) < model.vocab &&
                     std::ssize(ids) <= model.context);
  } catch (const ApiError& error) {
    refuse("{}", error.message);
  }
}

// However an answer is cut into tokens, it has the same content and calls.
void tool_calls(std::string_view input) {
  const jinja::Value tools = jinja::from_json(
      R"([{"function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}])",
      "tools");
  input = input.substr(0, 4096);
  for (int syntax = 0; syntax <= int(CallSyntax::kOlmo); ++syntax) {
    const auto parse = [&](size_t piece) {
      ToolCallParser parser(CallSyntax(syntax), tools, /*is_thinking=*/false);
      std::string all;
      for (size_t at = 0; at < input.size(); at += piece)
        all += parser.add(input.substr(at, piece));
      const auto [content, calls] = parser.finish();
      all += content;
      MEGALITH_CHECK(!calls.empty() || all == input);
      for (const ToolCall& call : calls) all += call.name + call.arguments;
      return all;
    };
    MEGALITH_CHECK(parse(1) == parse(input.size()));
  }
}

void gguf(std::string_view input) {
  MEGALITH_CHECK(Json::accept(read_gguf(input, "the input").metadata));
}

void curves(std::string_view input) { read_curves(draw_curves(read_curves(input))); }

}  // namespace megalith::fuzz
