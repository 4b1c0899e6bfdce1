#include "base/strings.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace megalith {
namespace {

constexpr std::string_view kWhiteSpace = " \t\n\r\f\v";

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// The format with which printf writes `text`, to go between apostrophes.
std::string printf_format(std::string_view text) {
  std::string format;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                         static_cast<utf8proc_ssize_t>(text.size()), &code);
    const std::string character(text.substr(0, std::max<ptrdiff_t>(length, 1)));
    text.remove_prefix(character.size());
    // A first dash would be an option, and bash may take ! for its history inside double quotes.
    const bool is_special = contains("'!", character) || (character == "-" && format.empty());
    if (character == "%" || character == "\\") {
      format += character + character;
    } else if (character == "\n" || character == "\t") {
      format += on_one_line(character);
    } else if (is_special || on_one_line(character) != character) {
      for (const char byte : character) format += fmt::format("\\{:03o}", uint8_t(byte));
    } else {
      format += character;
    }
  }
  return format;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                         static_cast<utf8proc_ssize_t>(text.size()), &code);
    const bool plain = length > 0 && (code == '\n' || code == '\t' ||
                                      utf8proc_category(code) != UTF8PROC_CATEGORY_CC);
    if (plain) {
      out += text.substr(0, length);
    } else {
      out += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(plain ? length : 1);
  }
  return out;
}

std::string on_one_line(const std::string& text) {
  // Unicode's Bidi_Control characters, and its separators of lines and paragraphs.
  const auto reorders = [](int32_t code) {
    return code == 0x061C || code == 0x200E || code == 0x200F ||
           (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  };
  const std::string valid = printable(text);
  std::string line;
  for (size_t at = 0, length = 0; at < valid.size(); at += length) {
    utf8proc_int32_t code = 0;
    length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(&valid[at]), -1, &code);
    if (code == '\n' || code == '\t') {
      line += code == '\n' ? "\\n" : "\\t";
    } else if (reorders(code)) {
      line += fmt::format("\\u{:04x}", code);
    } else {
      line.append(valid, at, length);
    }
  }
  return line;
}

size_t whole_characters(std::string_view text) {
  for (size_t back = 1; back <= std::min<size_t>(3, text.size()); ++back) {
    const auto byte = static_cast<uint8_t>(text[text.size() - back]);
    if ((byte & 0xC0) == 0x80) continue;
    const size_t length = byte >= 0xF0 ? 4 : byte >= 0xE0 ? 3 : byte >= 0xC0 ? 2 : 1;
    return length > back ? text.size() - back : text.size();
  }
  return text.size();
}

std::string shell_quoted(std::string_view word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("_-+=/.,:@%").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, plain)) return std::string(word);
  if (on_one_line(std::string(word)) == word) return "'" + join(split(word, '\''), "'\\''") + "'";
  // Not every shell has $'...', so printf spells the word. The shell drops the line feeds at the
  // end of its output, so those come from IFS, which is a space, a tab and a line feed.
  std::string ends;
  for (; word.ends_with('\n'); word.remove_suffix(1)) ends += "${IFS#??}";
  return fmt::format(R"("$(printf '{}'){}")", printf_format(word), ends);
}

std::string human_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.1f} {}iB", value, *unit);
}

std::string human_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto i = std::ssize(digits) - 3; i > (count < 0); i -= 3) digits.insert(i, ",");
  return digits;
}

std::string human_seconds(double seconds) {
  const int64_t s = std::llround(seconds);
  if (s < 60) return fmt::format("{}s", s);
  if (s < 3600) return fmt::format("{}m {:02}s", s / 60, s % 60);
  if (s < 86400) return fmt::format("{}h {:02}m", s / 3600, s / 60 % 60);
  return fmt::format("{}d {:02}h", s / 86400, s / 3600 % 24);
}

std::string count_of(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", human_count(count), noun, count == 1 ? "" : "s");
}

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(kWhiteSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kWhiteSpace) + 1 - first);
}

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  for (text = trimmed(text); !text.empty(); text = trimmed(text.substr(words.back().size())))
    words.emplace_back(text.substr(0, text.find_first_of(kWhiteSpace)));
  return words;
}

int64_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

size_t overlap(std::string_view text, std::string_view word) {
  size_t length = std::min(text.size(), word.size());
  while (!text.ends_with(word.substr(0, length))) --length;
  return length;
}

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c;
  return text;
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string out;
  for (const std::string& part : parts) {
    if (&part != parts.data()) out += separator;
    out += part;
  }
  return out;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

std::optional<double> parse_real(std::string_view text) {
  const auto value = parse<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  if (const auto exact = parse<int64_t>(text)) return exact;
  const auto real = parse_real(text);
  if (!real || *real != std::trunc(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*real);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& here = cost[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      here = std::min(
          {cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        here = std::min(here, cost[i - 2][j - 2] + 1);
    }
  }
  return cost[a.size()][b.size()];
}

std::optional<std::string> closest(std::string_view word, std::span<const std::string> candidates) {
  std::optional<std::string> best;
  size_t limit = std::max<size_t>(2, word.size() / 4) + 1;
  for (const std::string& candidate : candidates) {
    if (std::abs(std::ssize(word) - std::ssize(candidate)) >= int64_t(limit)) continue;
    const size_t distance = edit_distance(word, candidate);
    if (distance < limit) {
      best = candidate;
      limit = distance;
    }
  }
  return best;
}

}  // namespace megalith
