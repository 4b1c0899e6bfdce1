// Files that are read whole, each up to a limit.
#pragma once

#include <cstdint>
#include <string>

#include "base/file.h"

namespace megalith {

// Gemma's tokenizer.json, one of the largest, has 32 MiB.
inline constexpr int64_t kLargestTokenizerFile = 128 << 20;

std::string read_whole_bytes(const fs::path& path, int64_t most_bytes);
// As UTF-8 with "\n" for every kind of line end, however it was saved. The limit is on that text.
std::string read_whole_text(const fs::path& path, int64_t most_bytes);

// For a file that nobody named. Refuses a pipe or a device, which might never end or never answer.
bool file_is_present(const fs::path& path);

}  // namespace megalith
