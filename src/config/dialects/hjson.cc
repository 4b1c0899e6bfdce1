#include "config/dialects/hjson.h"

#include <re2/re2.h>

#include <algorithm>
#include <charconv>
#include <string_view>

#include "base/error.h"

namespace megalith {
namespace {

bool is_among(char c, std::string_view marks) { return marks.find(c) != marks.npos; }

// As it is written between YAML's double quotes.
std::string yaml_escaped(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const bool is_special = uint8_t(c) < ' ' || c == '"' || c == '\\';
    escaped += is_special ? fmt::format("\\x{:02x}", int(c)) : std::string(1, c);
  }
  return escaped;
}

// Follows the grammar of Python's `hjson`, and writes YAML in which every key and string is quoted.
class HjsonReader {
 public:
  HjsonReader(std::string_view text, const std::string& file)
      : text_(text), rest_(text), file_(file) {}

  std::string run() {
    skip_blanks();
    if (rest_.empty()) return "";
    const bool has_braces = is_among(rest_[0], "{[");
    open(has_braces ? take(1)[0] : '{');
    while (!closers_.empty()) {
      skip_blanks();
      const bool is_bare_root = !has_braces && closers_.size() == 1;
      if (rest_.empty() && !is_bare_root) refuse_unclosed();
      if (rest_.empty() || (!is_bare_root && rest_[0] == closers_.back())) {
        close();
      } else {
        read_member();
      }
    }
    skip_blanks();
    if (!rest_.empty()) slip("this follows the end of the settings; look for a stray bracket");
    return std::move(yaml_);
  }

 private:
  int64_t line() const { return std::count(text_.begin(), text_.end() - rest_.size(), '\n') + 1; }

  [[noreturn]] void slip(std::string_view what) const { refuse("{}:{}: {}", file_, line(), what); }

  [[noreturn]] void refuse_unclosed() {
    if (overrun_.empty()) slip("the file ends early; look for a missing comma, quote or bracket");
    rest_ = overrun_;
    slip(fmt::format("`{:.40}` has no quotes, so it takes the rest of its line, with the bracket",
                     rest_.substr(0, rest_.find_first_of("\r\n"))));
  }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Writes `token` on the line that `place`, a part of the text, starts on.
  void write(std::string_view place, std::string_view token) {
    yaml_.append(std::count(written_to_, place.data(), '\n'), '\n');
    written_to_ = place.data();
    yaml_ += token;
  }

  void skip_blanks() {
    while (true) {
      take(rest_.find_first_not_of(" \t\r\n"));
      if (rest_.starts_with('#') || rest_.starts_with("//")) {
        take(rest_.find_first_of("\r\n"));
      } else if (rest_.starts_with("/*")) {
        const size_t end = rest_.find("*/", 2);
        if (end == rest_.npos) slip("this comment never ends; close it with */");
        take(end + 2);
      } else {
        return;
      }
    }
  }

  void open(char bracket) {
    write(rest_, {&bracket, 1});
    closers_ += bracket == '{' ? '}' : ']';
    is_first_ = true;
  }

  void close() {
    yaml_ += closers_.back();
    closers_.pop_back();
    take(1);
    if (!closers_.empty()) end_value();
  }

  void end_value() {
    is_first_ = false;
    skip_blanks();
    if (rest_.starts_with(',')) take(1);
  }

  void read_member() {
    if (!is_first_) yaml_ += ", ";
    if (closers_.back() == '}') read_key();
    if (rest_.empty()) refuse_unclosed();
    if (is_among(rest_[0], "{[")) return open(take(1)[0]);
    const std::string_view place = rest_;
    write(place, rest_.starts_with("'''")    ? read_lines()
                 : is_among(rest_[0], "\"'") ? read_quoted()
                                             : read_bare());
    end_value();
  }

  void read_key() {
    const std::string_view place = rest_;
    const bool is_quoted = is_among(rest_[0], "\"'");
    std::string key;
    if (is_quoted) {
      key = read_quoted();
      skip_blanks();
    } else {
      key = '"' + yaml_escaped(take(rest_.find_first_of("{}[],: \t\r\n"))) + '"';
      take(rest_.find_first_not_of(" \t\r\n"));
    }
    const size_t length = rest_.data() - place.data();
    if (!rest_.starts_with(':') || length == 0) {
      rest_ = place;
      slip(fmt::format(
          "`{:.40}` belongs to no key; write numbers without commas, as in 0.5 and 1000, and "
          "settings as \"key\": value",
          place.substr(
              0, std::clamp<size_t>(place.find_first_of("\r\n"), 1, std::max<size_t>(length, 1)))));
    }
    take(1);
    skip_blanks();
    write(place, key + ": ");
  }

  // The 16 bits of a \uXXXX that the rest starts with, or -1.
  int code_unit() const {
    unsigned value = 0;
    if (rest_.size() < 6 || !rest_.starts_with("\\u")) return -1;
    const char* end = rest_.data() + 6;
    return std::from_chars(rest_.data() + 2, end, value, 16).ptr == end ? int(value) : -1;
  }

  std::string read_escape() {
    if (int code = code_unit(); code >= 0) {
      take(6);
      // JSON spells an emoji as two escapes of UTF-16, and YAML as one of UTF-32.
      if (const int low = code_unit(); code >> 10 == 0xD800 >> 10 && low >> 10 == 0xDC00 >> 10) {
        code = 0x10000 + (code & 1023) * 1024 + (low & 1023);
        take(6);
      }
      return fmt::format("\\U{:08X}", code);
    }
    const std::string_view escape = take(2);
    if (escape.size() < 2 || !is_among(escape[1], "\"'\\/bfnrt"))
      slip("a backslash starts no escape that JSON has; write it twice");
    return std::string(is_among(escape[1], "'/") ? escape.substr(1) : escape);
  }

  std::string read_quoted() {
    const char quote = take(1)[0];
    std::string quoted = "\"";
    while (!rest_.starts_with(quote)) {
      if (rest_.empty() || uint8_t(rest_[0]) < ' ')
        slip("a string is cut off; look for a missing comma, quote or bracket, or for a tab");
      quoted += rest_[0] == '\\' ? read_escape() : yaml_escaped(take(1));
    }
    take(1);
    return quoted + '"';
  }

  // A string in triple quotes. Each line loses as much indentation as the opening quotes have.
  std::string read_lines() {
    const std::string_view before = text_.substr(0, text_.size() - rest_.size());
    const size_t end = rest_.find("'''", 3);
    // On the first line, `hjson` measures that from the end of the file, or fails.
    if (before.size() < first_line_size_)
      slip("a string in triple quotes cannot start on the first line");
    if (end == rest_.npos) slip("a string in triple quotes never ends; close it with '''");
    std::string_view body = take(end + 3).substr(3, end - 3);
    const auto unindent = [&](size_t most) {
      body.remove_prefix(std::min({body.find_first_not_of(" \t\r"), most, body.size()}));
    };
    size_t indent = 0;  // In characters.
    if (body.find('\n') != body.npos) {
      for (const char c : before.substr(before.rfind('\n') + 1)) indent += (c & 0xC0) != 0x80;
    }
    unindent(body.size());
    std::string lines;
    for (bool is_start = true; !body.empty(); is_start = false) {
      const char c = body[0];
      body.remove_prefix(1);
      if (c == '\n') unindent(indent);
      if (c != '\r' && !(c == '\n' && is_start)) lines += c;
    }
    if (lines.ends_with('\n')) lines.pop_back();
    return '"' + yaml_escaped(lines) + '"';
  }

  // A number, true, false or null may be followed by a mark or a comment. Anything else is a string
  // that takes the rest of its line, with any comma, bracket or # in it.
  std::string read_bare() {
    if (is_among(rest_[0], "]},:"))
      slip("a key has no value; was a shell variable unset when the file was written?");
    static const RE2 literal(
        R"((true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)[ \t]*(?:[,}\]#\r\n]|/[/*]|$))",
        RE2::Latin1);
    re2::StringPiece ahead(rest_.data(), rest_.size()), found;
    if (RE2::Consume(&ahead, literal, &found)) return std::string(take(found.size()));

    const std::string_view place = rest_;
    std::string_view word = take(rest_.find_first_of("\r\n"));
    word = word.substr(0, word.find_last_not_of(" \t") + 1);
    // Python would strip any of Unicode's spaces from its ends.
    const auto is_unusual = [](uint8_t c) { return c < ' ' || c > '~'; };
    if (is_unusual(word.front()) || is_unusual(word.back())) {
      slip(fmt::format("`{:.40}` needs straight quotes, or holds a no-break space or a curly quote",
                       word));
    }
    if (overrun_.empty() && word.find_first_of("]}") != word.npos) overrun_ = place;
    return '"' + yaml_escaped(word) + '"';
  }

  const std::string_view text_;
  const size_t first_line_size_ = text_.find('\n');
  std::string_view rest_;
  std::string_view overrun_;  // From the first string without quotes that holds a closing bracket.
  const char* written_to_ = text_.data();
  const std::string& file_;
  std::string yaml_, closers_;  // The latter has a bracket for each open list or object.
  bool is_first_ = true;        // The innermost of those has no member yet.
};

}  // namespace

std::string hjson_as_yaml(std::string_view text, const std::string& file) {
  return HjsonReader(text, file).run();
}

}  // namespace megalith
