// Characters, in text that need not be valid UTF-8.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace megalith {

// A byte that belongs to no character counts as one, with a negative code.
struct Character {
  int32_t code;
  size_t length;
};

// `text` is not empty.
inline Character first_character(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  if (bytes[0] < 0x80) return {bytes[0], 1};
  int32_t code = -1;
  const auto length = utf8proc_iterate(bytes, std::ssize(text), &code);
  return length > 0 ? Character{code, static_cast<size_t>(length)} : Character{-1, 1};
}

// `text` is not empty.
inline Character last_character(std::string_view text) {
  for (size_t length = 1; length <= std::min<size_t>(4, text.size()); ++length) {
    const Character last = first_character(text.substr(text.size() - length));
    if (last.code >= 0 && last.length == length) return last;
  }
  return {-1, 1};
}

// The length of the longest prefix that is valid UTF-8.
inline size_t valid_prefix(std::string_view text) {
  size_t end = 0;
  while (end < text.size()) {
    const Character next = first_character(text.substr(end));
    if (next.code < 0) break;
    end += next.length;
  }
  return end;
}

inline void append_character(int32_t code, std::string& text) {
  uint8_t bytes[4];
  text.append(reinterpret_cast<const char*>(bytes), utf8proc_encode_char(code, bytes));
}

}  // namespace megalith
