#include "chat/tool_calls.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "chat/jinja/json.h"
#include "io/json.h"

namespace megalith {
namespace {

using jinja::Collection;
using jinja::Value;

struct CallMarks {
  std::string_view open, close;
  std::string_view before_name, after_name;  // As the model would write them.
};

const CallMarks& marks_of(CallSyntax syntax) {
  constexpr std::string_view kArguments = R"(", "arguments":)";
  static constexpr CallMarks kMarks[] = {
      {"<tool_call>", "</tool_call>", "\n{\"name\": \"", kArguments},
      {"<|tool_call|>", "<|/tool_call|>", R"([{"name": ")", kArguments},
      {"[TOOL_CALLS]", "", R"([{"name": ")", kArguments},
      {"", "", R"({"name": ")", R"(", "parameters":)"},
      {"[TOOL_CALLS]", "", "", "[ARGS]"},
      {"<tool_call>", "</tool_call>", "\n<function=", ">\n"},
      {"<|tool_call>", "<tool_call|>", "call:", "{"},
      {"<function_calls>", "</function_calls>", "", "("}};
  return kMarks[int(syntax)];
}

constexpr std::string_view kPythonTag = "<|python_tag|>", kGemmaQuote = "<|\"|>";
constexpr std::string_view kBlank = " \t\r\n";

Value member(const Value& dict, std::string_view key) {
  const Value* found = dict.as_dict() ? dict.as_dict()->find(key) : nullptr;
  return found ? *found : Value();
}

// Reads one or more calls. It throws jinja::Stop on anything else.
class CallReader {
 public:
  CallReader(CallSyntax syntax, const Value& tools, std::string_view text)
      : syntax_(syntax), tools_(tools), rest_(text) {}

  // Whatever the model says between or after its calls is content.
  ToolCallParser::Rest read() {
    const CallMarks& marks = marks_of(syntax_);
    std::string content;
    while (!rest_.empty()) {
      if (syntax_ == CallSyntax::kLlama && !take(kPythonTag)) take(";");
      expect(marks.open);
      read_block();
      take(marks.close);
      const size_t next = std::min(rest_.find(marks.open), rest_.size());
      content += trimmed(rest_.substr(0, next));
      rest_ = trimmed(rest_.substr(next));
    }
    return {content, std::move(calls_)};
  }

 private:
  void read_block() {
    switch (syntax_) {
      case CallSyntax::kMistral: {
        const std::string_view head = until("[ARGS]");
        return add(head.substr(0, head.find("[CALL_ID]")), json_value());
      }
      case CallSyntax::kQwenXml:
        return read_xml();
      case CallSyntax::kGemma: {
        expect("call:");
        const std::string_view name = until("{");
        return add(name, members(":", "}", 0));
      }
      case CallSyntax::kOlmo:
        do {
          const std::string_view name = until("(");
          add(name, members("=", ")", 0));
        } while (!trimmed(rest_).empty() && !trimmed(rest_).starts_with('<'));
        return;
      default:
        const Value value = json_value();
        for (const Value& call : value.as_list() ? value.elements() : std::vector{value})
          add_object(call);
    }
  }

  void add(std::string_view name, const Value& arguments) {
    name = trimmed(name);
    if (name.empty() || name.find_first_of(kBlank) != name.npos || !arguments.as_dict())
      jinja::stop("no call");
    calls_.push_back({std::string(name), jinja::to_json(arguments).bytes});
  }

  void add_object(const Value& call) {
    Value arguments = member(call, "arguments");
    if (arguments.is_null()) arguments = member(call, "parameters");
    if (arguments.as_text()) arguments = jinja::try_json(arguments.text().bytes).value_or(false);
    const Value name = member(call, "name");
    // With no mark before it, an object may be an ordinary answer.
    if (syntax_ == CallSyntax::kLlama && schema_of(name.text().bytes).is_null())
      jinja::stop("no tool");
    add(name.text().bytes, arguments.is_null() ? Collection{Collection::kDict} : arguments);
  }

  Value schema_of(std::string_view name) const {
    for (const Value& tool : tools_.elements()) {
      Value function = member(tool, "function");
      if (member(function, "name") == Value(jinja::Text{std::string(name)})) return function;
    }
    return {};
  }

  // Strings have no quotes here, so only the tool's schema can tell "1" from 1.
  void read_xml() {
    expect("<function=");
    const std::string_view name = until(">");
    const Value properties = member(member(schema_of(name), "parameters"), "properties");
    Collection arguments{Collection::kDict};
    while (take("<parameter=")) {
      const std::string_view key = until(">");
      std::string_view text = until("</parameter>");
      if (text.starts_with('\n')) text.remove_prefix(1);
      if (text.ends_with('\n')) text.remove_suffix(1);
      const Value schema = member(properties, key), type = member(schema, "type");
      const Value types = type.is_null() ? member(schema, "anyOf") : type;
      const bool is_text = !types.is_null() && contains(jinja::to_json(types).bytes, "\"string\"");
      const std::optional<Value> typed = is_text ? std::nullopt : literal(text);
      arguments.set(key, typed.value_or(jinja::Text{std::string(text)}));
    }
    expect("</function>");
    add(name, arguments);
  }

  // JSON, or one of Python's constants.
  static std::optional<Value> literal(std::string_view text) {
    text = trimmed(text);
    if (text == "True" || text == "False") return text == "True";
    return text == "None" ? Value::None() : jinja::try_json(text);
  }

  // The members of an object whose keys need no quotes, after its opening bracket.
  Collection members(std::string_view sign, std::string_view close, int depth) {
    Collection dict{Collection::kDict};
    while (!take(close)) {
      if (!dict.keys.empty()) expect(",");
      const std::string_view key = take(kGemmaQuote) ? until(kGemmaQuote) : "";
      const std::string_view bare = trimmed(until(sign));
      dict.set(key.empty() ? bare : key,
               syntax_ == CallSyntax::kGemma ? gemma_value(depth + 1) : json_value());
    }
    return dict;
  }

  Value gemma_value(int depth) {
    if (depth > kDeepestJson) jinja::stop("too deep");
    if (take(kGemmaQuote)) return jinja::Text{std::string(until(kGemmaQuote))};
    if (take("{")) return members(":", "}", depth);
    if (!take("[")) return json_value();
    Collection list;
    while (!take("]")) {
      if (!list.values.empty()) expect(",");
      list.add(gemma_value(depth + 1));
    }
    return list;
  }

  // It ends with its own closing bracket, or else at a comma or a bracket that is not its own.
  Value json_value() {
    size_t end = 0;
    bool is_quoted = false;
    for (int depth = 0; end < rest_.size(); ++end) {
      const char c = rest_[end];
      if (c == '"') is_quoted = !is_quoted;
      if (is_quoted) {
        end += c == '\\';
        continue;
      }
      if (depth == 0 && contains(",)]}", {&c, 1})) break;
      depth += c == '{' || c == '[';
      if ((c == '}' || c == ']') && --depth == 0) {
        ++end;
        break;
      }
    }
    const std::optional<Value> value = literal(rest_.substr(0, end));
    if (!value) jinja::stop("no value");
    rest_.remove_prefix(std::min(end, rest_.size()));
    return *value;
  }

  // Both skip white space first.
  bool take(std::string_view mark) {
    const size_t start = std::min(rest_.find_first_not_of(kBlank), rest_.size());
    if (!rest_.substr(start).starts_with(mark)) return false;
    rest_.remove_prefix(start + mark.size());
    return true;
  }
  void expect(std::string_view mark) {
    if (!take(mark)) jinja::stop("no {}", mark);
  }

  std::string_view until(std::string_view mark) {
    const size_t end = rest_.find(mark);
    if (end == rest_.npos) jinja::stop("no {}", mark);
    return std::exchange(rest_, rest_.substr(end + mark.size())).substr(0, end);
  }

  CallSyntax syntax_;
  const Value& tools_;
  std::string_view rest_;
  std::vector<ToolCall> calls_;
};

}  // namespace

std::optional<CallSyntax> call_syntax_of(const ChatFormat& format) {
  using enum CallSyntax;
  constexpr std::pair<std::string_view, CallSyntax> kSigns[] = {
      {"<|tool_call>", kGemma},    {"<parameter=", kQwenXml},      {"<tool_call>", kHermes},
      {"[ARGS]", kMistral},        {"[TOOL_CALLS]", kMistralList}, {"<function_calls>", kOlmo},
      {"<|tool_call|>", kGranite}, {"\"parameters\": ", kLlama}};
  if (format.mentions("<arg_key>")) return std::nullopt;  // GLM's, which has Hermes's marks.
  for (const auto& [sign, syntax] : kSigns) {
    if (format.mentions(sign)) return syntax;
  }
  return std::nullopt;
}

std::string start_of_call(CallSyntax syntax, const std::string& name) {
  const CallMarks& marks = marks_of(syntax);
  return fmt::format("{}{}{}{}", marks.open, marks.before_name, name,
                     name.empty() ? "" : marks.after_name);
}

std::string ToolCallParser::add(std::string_view text) {
  held_ += text;
  if (is_calling_) return "";
  const auto release = [&](size_t count) {
    has_spoken_ |= count > 0;
    return std::exchange(held_, held_.substr(count)).substr(0, count);
  };
  if (const std::string_view start = trimmed(held_); !has_spoken_ && !is_thinking_) {
    if (kThinkOpen.starts_with(start) && start != kThinkOpen) return "";
    is_thinking_ = start.starts_with(kThinkOpen);
    if (syntax_ == CallSyntax::kLlama) {
      is_calling_ = start.starts_with('{') || start.starts_with(kPythonTag);
      if (is_calling_ || kPythonTag.starts_with(start)) return "";
    }
  }
  if (syntax_ == CallSyntax::kLlama) return release(held_.size());

  // A model that thinks about a call is not making one.
  const std::string_view mark = is_thinking_ ? kThinkClose : marks_of(syntax_).open;
  const size_t found = held_.find(mark);
  if (found != held_.npos && std::exchange(is_thinking_, false)) {
    const std::string thoughts = release(found + mark.size());
    return thoughts + add("");
  }
  is_calling_ = found != held_.npos;
  const size_t end = is_calling_ ? found : held_.size() - overlap(held_, mark);
  // The white space before a call is no content.
  return release(std::string_view(held_).substr(0, end).find_last_not_of(kBlank) + 1);
}

ToolCallParser::Rest ToolCallParser::finish() const {
  if (!is_calling_) return {held_};
  try {
    Rest rest = CallReader(syntax_, tools_, held_).read();
    return rest.calls.empty() ? Rest{held_} : rest;
  } catch (const jinja::Stop&) {
    return {held_};
  } catch (const Error&) {
    return {held_};
  }
}

}  // namespace megalith
