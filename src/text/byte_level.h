// GPT-2's spelling of bytes, in which each has a visible character: a space is "Ġ".
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace megalith {

std::string spell_bytes(std::string_view bytes);

// Nothing if a character of `spelling` stands for no byte.
std::optional<std::string> unspell_bytes(std::string_view spelling);

}  // namespace megalith
