// String helpers: escaping, formatting for people, splitting, and parsing numbers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace megalith {

// `text` with control characters and invalid UTF-8 spelt as \xNN, so that no terminal obeys it.
// Line feeds and tabs stay.
std::string printable(std::string_view text);
// Like printable(), but also escapes line feeds, tabs and Unicode's bidirectional controls.
std::string on_one_line(const std::string& text);

// The length of the longest prefix that does not end in the middle of a UTF-8 character.
size_t whole_characters(std::string_view text);

int64_t count_characters(std::string_view utf8);

// `word` as any POSIX shell would read it back, in characters that `on_one_line` leaves alone.
std::string shell_quoted(std::string_view word);

std::string human_bytes(int64_t bytes);                      // "1.5 GiB"
std::string human_count(int64_t count);                      // "1,234,567"
std::string human_seconds(double seconds);                   // "1h 02m"
std::string count_of(int64_t count, std::string_view noun);  // "1 rank", "2 ranks"

std::string lower_case(std::string text);  // Of ASCII letters alone, whatever the locale.
std::string join(std::span<const std::string> parts, std::string_view separator);
std::vector<std::string> split(std::string_view text, char separator);
std::vector<std::string> words_of(std::string_view text);  // What lies between white space.
std::string_view trimmed(std::string_view text);           // Of white space at both ends.

// The length of the longest suffix of `text` that is a prefix of `word`.
size_t overlap(std::string_view text, std::string_view word);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// The whole of `text` as a finite number, whatever the locale. Integers may be written "5e8".
std::optional<double> parse_real(std::string_view text);
std::optional<int64_t> parse_integer(std::string_view text);

// The edit distance: insertions, deletions, substitutions and swaps of neighbours count 1 each.
size_t edit_distance(std::string_view a, std::string_view b);
// The candidate that `word` is most likely a misspelling of, if one is close.
std::optional<std::string> closest(std::string_view word, std::span<const std::string> candidates);

}  // namespace megalith
