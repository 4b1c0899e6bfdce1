#include "chat/jinja/builtins.h"

#include <algorithm>
#include <cmath>
#include <ctime>

#include "base/strings.h"
#include "chat/jinja/json.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/sequences.h"
#include "tokenizer/utf8.h"

namespace megalith::jinja {
namespace {

[[noreturn]] void unknown(std::string_view kind, const Call& call) {
  stop("it uses the {} \"{:.40}\", or arguments to it, that we lack", kind, call.name);
}

bool is_kind(const Value& value, Collection::Kind kind) {
  return value.as_collection() && value.as_collection()->kind == kind;
}

int64_t character_count(std::string_view text) {
  int64_t count = 0;
  for (; !text.empty(); ++count) text.remove_prefix(first_character(text).length);
  return count;
}

// `characters` is none for white space.
Text stripped(const Text& text, const Value& characters, bool left, bool right) {
  std::string_view rest = text.bytes;
  size_t begin = 0;
  if (characters.as<Value::None>()) {
    if (right) rest = rest.substr(0, before_space(rest));
    if (left) begin = after_space(rest);
    return text.slice(begin, rest.size());
  }
  const std::string& set = characters.text().bytes;
  if (set.size() > 256) stop("it strips a very large set of characters");
  const auto listed = [&](std::string_view one) { return set.find(one) != set.npos; };
  while (right && !rest.empty() && listed(rest.substr(rest.size() - last_character(rest).length))) {
    rest.remove_suffix(last_character(rest).length);
  }
  while (left && begin < rest.size()) {
    const size_t length = first_character(rest.substr(begin)).length;
    if (!listed(rest.substr(begin, length))) break;
    begin += length;
  }
  return text.slice(begin, rest.size());
}

// A negative `cuts` has no limit.
Collection split_text(const Text& text, const std::string& separator, int64_t cuts) {
  if (separator.empty()) stop("it splits at an empty string");
  Collection parts;
  size_t begin = 0;
  for (size_t end;
       cuts != 0 && (end = find_text(text.bytes, separator, begin)) != separator.npos;) {
    parts.add(text.slice(begin, end));
    begin = end + separator.size();
    if (cuts > 0) --cuts;
  }
  parts.add(text.slice(begin, text.bytes.size()));
  return parts;
}

Text joined(const std::vector<Value>& parts, const Text& separator) {
  Text all;
  for (const Value& part : parts) {
    if (&part != parts.data()) all.append(separator);
    all.append(part.printed());
  }
  return all;
}

// `how` is "upper", "capitalize" or "title".
Text recased(Text text, std::string_view how) {
  for (char& c : text.bytes) {
    const bool letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
    if ((c & 0x80) || (how == "title" && !letter)) stop("it uses \"{}\" on more than A to Z", how);
    const bool upper = how == "upper" || &c == text.bytes.data();
    if (letter) c = static_cast<char>(upper ? c & ~0x20 : c | 0x20);
  }
  return text;
}

Text tojson(const Call& call) {
  const std::vector<Value> given =
      call.bound({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = given[0].truthy(), .sort_keys = given[3].truthy()};
  const auto short_text = [](const Value& value) {
    if (value.weight() > kMaxName) stop("it gives tojson a very long separator");
    return value.text().bytes;
  };
  if (!given[1].is_null()) {
    style.indent = short_text(given[1].as_text() ? given[1] : operate("*", Text{" "}, given[1]));
    style.comma.pop_back();
  }
  if (!given[2].is_null()) {
    style.comma = short_text(item_of(given[2], int64_t{0}));
    style.colon = short_text(item_of(given[2], int64_t{1}));
  }
  return to_json(call.arguments[0], style);
}

// The filters int and float give 0 for what is no number.
double number_in(const Value& value) {
  if (value.is_number()) return value.real();
  return value.as_text() ? parse_real(trimmed(value.text().bytes)).value_or(0) : 0;
}

bool has_edge(const Text& text, const Value& edges, bool at_start) {
  const auto matches = [&](const Value& edge) {
    const std::string& bytes = edge.text().bytes;
    return at_start ? text.bytes.starts_with(bytes) : text.bytes.ends_with(bytes);
  };
  return edges.as_collection() ? std::ranges::any_of(edges.elements(), matches) : matches(edges);
}

Collection range(const Call& call) {
  constexpr size_t kMaxRange = 100'000;  // As in the Jinja sandbox that transformers uses.
  const bool from_zero = call.arguments.size() == 1;
  const Value end = call.get(from_zero ? 0 : 1), step = call.get(2, int64_t{1});
  if (step.integer() == 0) stop("it counts in steps of 0");
  Collection numbers;
  for (Value i = from_zero ? int64_t{0} : call.get(0).integer();
       operate(step.integer() > 0 ? "<" : ">", i, end).truthy(); i = operate("+", i, step)) {
    if (numbers.values.size() == kMaxRange) stop("it makes a range of over {} numbers", kMaxRange);
    numbers.add(i);
  }
  return numbers;
}

Text formatted_time(const std::string& format, std::time_t moment) {
  for (size_t at = 0; (at = format.find('%', at)) != format.npos; at += 2) {
    const std::string_view code = std::string_view(format).substr(at + 1, 1);
    if (code.find_first_of("aAbBdeHImMpSyY-%") != 0) stop("it uses the time format %{}", code);
  }
  std::tm local{};
  char text[256];
  return {{text, std::strftime(text, sizeof(text), format.c_str(), localtime_r(&moment, &local))}};
}

}  // namespace

Collection collect(const std::vector<Value>& values, Collection::Kind kind) {
  Collection all{kind};
  for (const Value& value : values) all.add(value);
  return all;
}

Collection pairs_of(const Collection& dict, Collection::Kind kind) {
  Collection pairs{kind};
  for (size_t i = 0; i < dict.keys.size(); ++i) {
    pairs.add(collect({dict.key(i), dict.values[i]}));
  }
  return pairs;
}

Text lowered(const Text& text) {
  constexpr int32_t kDottedI = 0x130, kSigma = 0x3A3;
  std::string lower;
  std::string_view rest = text.bytes;
  for (bool after_letter = false; !rest.empty();) {
    const auto [code, length] = first_character(rest);
    rest.remove_prefix(length);
    const auto is_letter = [](int32_t c) { return utf8proc_islower(c) || utf8proc_isupper(c); };
    if (code == kDottedI) {
      lower += "i\u0307";
    } else if (code == kSigma && after_letter &&
               (rest.empty() || !is_letter(first_character(rest).code))) {
      lower += "ς";  // It ends a word.
    } else if (code >= 0) {
      append_character(utf8proc_tolower(code), lower);
    }
    after_letter = is_letter(code);
  }
  if (lower.size() == text.bytes.size() || text.spans.empty()) return {lower, text.spans};
  return given_by(std::move(lower), text.spans[0].source);
}

std::vector<Value> Call::bound(std::initializer_list<std::string_view> names) const {
  std::vector<Value> values(names.size());
  const size_t unnamed = arguments.size() - labels.size();
  for (size_t i = 1; i < arguments.size(); ++i) {
    const size_t place =
        i < unnamed ? i - 1 : std::ranges::find(names, labels[i - unnamed]) - names.begin();
    if (place >= names.size()) unknown("filter", *this);
    values[place] = arguments[i];
  }
  return values;
}

Value call_function(const Call& call) {
  if (call.is("raise_exception")) throw Stop{call.get(0).printed().bytes, /*raised=*/true};
  if (call.is("range", 1, 3)) return range(call);
  if (call.is("strftime_now")) return formatted_time(call.arguments[0].text().bytes, call.now);
  if ((call.name == "namespace" || call.name == "dict") &&
      call.labels.size() == call.arguments.size()) {
    Collection all{call.name == "dict" ? Collection::kDict : Collection::kNamespace};
    for (size_t i = 0; i < call.labels.size(); ++i) all.set(call.labels[i], call.arguments[i]);
    return all;
  }
  unknown("function", call);
}

Value call_method(const Call& call) {
  const Value& self = call.arguments[0];
  if (is_kind(self, Collection::kDict)) {
    const Collection& dict = *self.as_collection();
    if (call.is("get", 2, 3)) {
      const Text* key = call.arguments[1].as_text();
      const Value* value = key ? dict.find(key->bytes) : nullptr;
      return value ? *value : call.get(2);
    }
    if (call.is("items")) return pairs_of(dict, Collection::kList);
    if (call.is("keys")) return collect(self.elements());
    if (call.is("values")) return collect(dict.values);
  } else if (const Text* text = self.as_text()) {
    if (call.is("strip", 1, 2) || call.is("lstrip", 1, 2) || call.is("rstrip", 1, 2)) {
      return stripped(*text, call.get(1), call.name != "rstrip", call.name != "lstrip");
    }
    if (call.is("startswith", 2) || call.is("endswith", 2)) {
      return has_edge(*text, call.arguments[1], call.name == "startswith");
    }
    if (call.is("split", 2, 3)) {
      return split_text(*text, call.arguments[1].text().bytes, call.get(2, int64_t{-1}).integer());
    }
    if (call.is("replace", 3, 4)) {
      const int64_t times = call.get(3, int64_t{-1}).integer();
      return joined(split_text(*text, call.arguments[1].text().bytes, times).values,
                    call.arguments[2].text());
    }
    if (call.is("join", 2)) return joined(call.arguments[1].elements(), *text);
    if (call.is("lower")) return lowered(*text);
    if (call.is("upper") || call.is("capitalize") || call.is("title")) {
      return recased(*text, call.name);
    }
  }
  unknown("method", call);
}

Value call_filter(const Call& call) {
  const Value& self = call.arguments[0];
  if (call.is("trim", 1, 2)) return stripped(self.printed(), call.get(1), true, true);
  if (call.is("length") || call.is("count")) {
    if (self.as_text()) return character_count(self.text().bytes);
    if (is_kind(self, Collection::kList) || is_kind(self, Collection::kDict))
      return std::ssize(self.as_collection()->values);
    if (!is_kind(self, Collection::kGenerator)) return std::ssize(self.elements());
  }
  if (call.is("string") || call.is("safe")) return self.printed();
  if (call.is("default", 1, 3) || call.is("d", 1, 3) ||
      (call.name == "default" && call.arguments.size() == 3 && call.labels.back() == "boolean")) {
    const bool missing = self.as<Value::Undefined>() || (call.get(2).truthy() && !self.truthy());
    return missing ? call.get(1, Text{}) : self;
  }
  if (call.is("upper") || call.is("lower") || call.is("capitalize") || call.is("title") ||
      call.is("replace", 3, 4)) {
    Call method = call;
    method.arguments[0] = self.printed();
    return call_method(method);
  }
  if (call.name == "tojson") return tojson(call);
  if (call.is("int") && self.as<int64_t>()) return self;
  if (call.is("int") && std::abs(number_in(self)) < 0x1p53) return int64_t(number_in(self));
  if (call.is("float")) return Decimal{fmt::format("{:.17e}", number_in(self))};
  if (call.is("list")) return collect(self.elements());
  if (call.is("join", 1, 2)) return joined(self.elements(), call.get(1, Text{}).printed());
  if (call.is("first") || call.is("last")) {
    return item_of(collect(self.elements()), int64_t{call.name == "first" ? 0 : -1});
  }
  if (call.is("reverse") && is_kind(self, Collection::kList)) {
    const std::vector<Value>& values = self.as_collection()->values;
    return collect({values.rbegin(), values.rend()}, Collection::kGenerator);
  }
  if (call.is("items") && self.as<Value::Undefined>()) return Collection{Collection::kGenerator};
  if (call.is("items") && is_kind(self, Collection::kDict)) {
    return pairs_of(*self.as_collection(), Collection::kGenerator);
  }
  if (auto sequence = call_sequence_filter(call)) return *sequence;
  unknown("filter", call);
}

bool call_test(const Call& call) {
  const Value& self = call.arguments[0];
  const bool undefined = self.as<Value::Undefined>(), boolean = self.as<bool>();
  if (call.is("defined")) return !undefined;
  if (call.is("undefined")) return undefined;
  if (call.is("none")) return self.as<Value::None>();
  if (call.is("string")) return self.as_text();
  if (call.is("mapping")) return is_kind(self, Collection::kDict);
  if (call.is("iterable") || call.is("sequence")) {
    return undefined || self.as_text() || is_kind(self, Collection::kList) ||
           is_kind(self, Collection::kDict) ||
           (call.name == "iterable" && is_kind(self, Collection::kGenerator));
  }
  if (call.is("boolean")) return boolean;
  if (call.is("true") || call.is("false")) return boolean && self.truthy() == (call.name == "true");
  if (call.is("integer")) return self.as<int64_t>();
  if (call.is("number")) return self.is_number();
  if (call.is("float")) return self.as_decimal() != nullptr;
  if (call.is("even") || call.is("odd")) return (self.integer() % 2 == 0) == (call.name == "even");
  if (call.is("divisibleby", 2)) return !operate("%", self, call.arguments[1]).truthy();
  if (call.is("sameas", 2) && (call.get(1).as<bool>() || call.get(1).as<Value::None>())) {
    return (boolean || !self.is_number()) && self == call.arguments[1];
  }
  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"equalto", "=="}, {"eq", "=="}, {"ne", "!="}, {"lt", "<"},
      {"le", "<="},      {"gt", ">"},  {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, symbol] : kComparisons) {
    if (call.is(word, 2) || call.is(symbol, 2)) return operate(symbol, self, call.get(1)).truthy();
  }
  unknown("test", call);
}

}  // namespace megalith::jinja
