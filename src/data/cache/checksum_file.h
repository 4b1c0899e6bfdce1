// The checksum of some files in the data cache, which lies beside the first of them. With it go the
// files' timestamps, so they are read again only if something has touched them.
#pragma once

#include "base/file.h"

namespace megalith {

inline constexpr std::string_view kChecksumEnding = ".xxh3";

// Call it when the files have been written.
void write_checksum(const std::vector<fs::path>& files);
// Whether they are all there, and are as they were then.
bool matches_checksum(const std::vector<fs::path>& files);

}  // namespace megalith
