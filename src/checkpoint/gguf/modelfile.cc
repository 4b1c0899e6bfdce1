#include "checkpoint/gguf/modelfile.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

// What a template writes before, between and after the contents of a chat with these roles. It is
// empty if the template refuses the chat, or does not write each content once and in order.
std::vector<std::string> text_around(const ChatFormat& format,
                                     const std::vector<std::string>& roles) {
  Chat chat;
  for (const std::string& role : roles)
    chat.messages.push_back({role, fmt::format("Content{}Here", chat.messages.size())});
  std::string rest;
  try {
    rest = format.chat_template().render(chat, /*add_generation_prompt=*/true).bytes;
  } catch (const Error&) {
    return {};
  }
  // Ollama adds the BOS itself.
  const std::string bos = format.tokenizer().decode(format.tokenizer().prompt_marks().before);
  if (rest.starts_with(bos)) rest.erase(0, bos.size());
  std::vector<std::string> parts;
  for (const ChatMessage& message : chat.messages) {
    const size_t at = rest.find(message.content);
    if (at == rest.npos || at != rest.rfind(message.content)) return {};
    parts.push_back(rest.substr(0, at));
    rest.erase(0, at + message.content.size());
  }
  parts.push_back(rest);
  return parts;
}

// Text that Go or the Modelfile would take for syntax goes into a string constant.
std::string go_text(const std::string& text) {
  if (text.find_first_of("{}\"\r") == text.npos) return text;
  std::string escaped;
  for (const char c : text)
    escaped +=
        c == '"' || c == '\\' || uint8_t(c) < ' ' ? fmt::format("\\x{:02x}", c) : std::string(1, c);
  return "{{ \"" + escaped + "\" }}";
}

// Nothing unless every turn but the last is written alike.
std::optional<std::string> go_template(const ChatFormat& format) {
  using Parts = std::vector<std::string>;
  const Parts one = text_around(format, {"user"}),
              three = text_around(format, {"user", "assistant", "user", "assistant", "user"});
  if (one.empty() || three.empty() ||
      three != Parts{one[0], three[1], three[2], three[1], three[2], one[1]})
    return std::nullopt;
  // A format with no place for a system message gets it at the start of the first turn.
  Parts system = text_around(format, {"system", "user", "assistant", "user"});
  if (system.empty()) system = {one[0], "\n\n", three[1], three[2], one[1]};
  if (Parts(system.begin() + 2, system.end()) != Parts{three[1], three[2], one[1]})
    return std::nullopt;
  return "{{ if .System }}" + go_text(system[0]) + "{{ .System }}" + go_text(system[1]) +
         "{{ else }}" + go_text(one[0]) + "{{ end }}" +
         R"({{ range $i, $m := .Messages }}{{ if eq .Role "user" }})" +
         "{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}" + go_text(one[1]) +
         "{{ else }}" + go_text(three[1]) +
         R"({{ end }}{{ else if eq .Role "assistant" }}{{ .Content }})" + go_text(three[2]) +
         "{{ end }}{{ end }}";
}

// Ollama's own defaults include a repetition penalty, which the model was not tuned for.
std::string sampling_parameters(const std::string& generation_config) {
  const std::string origin = "generation_config.json";
  const Json json =
      generation_config.empty() ? Json::object() : parse_json(generation_config, origin);
  const JsonObject file(json, origin);
  std::string lines =
      fmt::format("PARAMETER repeat_penalty {}\n", file.get("repetition_penalty", 1.0));
  for (const char* key : {"temperature", "top_p", "top_k"}) {
    if (const auto value = file.find<double>(key))
      lines += fmt::format("PARAMETER {} {}\n", key, *value);
  }
  return lines;
}

}  // namespace

std::string modelfile_text(const ModelfileContents& contents) {
  std::string text = fmt::format("FROM \"./{}\"\n", contents.gguf_name);
  if (const auto translated = contents.chat ? go_template(*contents.chat) : std::nullopt) {
    text += "TEMPLATE \"\"\"" + *translated + "\"\"\"\n";
  } else if (contents.chat) {
    warn_of(
        "odd-tokenizer",
        "the chat template has no plain form in Go, so the Modelfile has no TEMPLATE; write one, "
        "or Ollama will guess");
  }
  for (const int32_t id : contents.end_tokens) {
    const std::string stop = contents.tokenizer.decode({&id, 1});
    if (!stop.empty() && stop == on_one_line(stop) && !contains(stop, "\""))
      text += fmt::format("PARAMETER stop \"{}\"\n", stop);
  }
  return text + sampling_parameters(contents.generation_config);
}

}  // namespace megalith
