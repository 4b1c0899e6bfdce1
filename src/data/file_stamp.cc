#include "data/file_stamp.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <ctime>

#include "io/digest.h"

namespace megalith {

FileStamp stamp_of(const std::vector<fs::path>& files) {
  constexpr int kCoarsestTick = 2;  // Seconds.
  FileStamp stamp;
  for (const fs::path& file : files) {
    struct stat status {};
    if (stat(file.c_str(), &status) != 0) fail_on_file("read", file, errno);
    stamp.digest += fmt::format("{} {} ", fs::absolute(file).string(), status.st_ino);
    stamp.has_pipe |= !S_ISREG(status.st_mode);
    if (!S_ISREG(status.st_mode)) continue;
    stamp.digest +=
        fmt::format("{} {}.{} {}.{} ", status.st_size, status.st_mtim.tv_sec,
                    status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    stamp.bytes += status.st_size;
    stamp.is_reliable &= std::time(nullptr) > status.st_ctim.tv_sec + kCoarsestTick;
  }
  stamp.digest = FileDigest::of(stamp.digest).xxh3;
  return stamp;
}

}  // namespace megalith
