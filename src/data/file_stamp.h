// Tells whether files have changed, without reading them.
#pragma once

#include "base/file.h"

namespace megalith {

// Changes whenever one of the files does, unless that is within a tick of the file system's clock.
struct FileStamp {
  std::string digest;
  // The last change is old enough that a new one would get a later timestamp.
  bool is_reliable = true;
  bool has_pipe = false;
  int64_t bytes = 0;
};

FileStamp stamp_of(const std::vector<fs::path>& files);

}  // namespace megalith
