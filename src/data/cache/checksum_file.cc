#include "data/cache/checksum_file.h"

#include <mutex>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "data/file_stamp.h"
#include "io/digest.h"
#include "io/scratch_file.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

fs::path checksum_path(const std::vector<fs::path>& files) {
  return files[0].string() + std::string(kChecksumEnding);
}

std::string checksum_of(const std::vector<fs::path>& files) {
  std::string digests;
  for (const fs::path& file : files) digests += FileDigest::of_file(file).xxh3;
  return digests;
}

// The file has "CHECKSUM STAMP".
void store(const std::vector<fs::path>& files, const std::string& checksum,
           const FileStamp& stamp) {
  ScratchFile file(checksum_path(files));
  file.append(checksum + " " + stamp.digest);
  file.sync();
  file.rename_to_destination();
}

}  // namespace

void write_checksum(const std::vector<fs::path>& files) {
  const FileStamp stamp = stamp_of(files);
  store(files, checksum_of(files), stamp);
}

bool matches_checksum(const std::vector<fs::path>& files) {
  // What this process has read already, since a read-only cache cannot note that.
  static std::mutex mutex;
  static std::set<std::string> verified;
  bool matches = false;
  try {
    const std::vector<std::string> stored = split(read_bytes(checksum_path(files)), ' ');
    const FileStamp stamp = stamp_of(files);
    if (stored.size() != 2 || stamp.has_pipe) return false;
    const std::lock_guard lock(mutex);
    if (stored[1] == stamp.digest || verified.contains(stamp.digest)) return true;
    matches = stored[0] == checksum_of(files);
    if (!matches) return false;
    verified.insert(stamp.digest);
    store(files, stored[0], stamp);
  } catch (const Error&) {
    // A file is missing, or the cache cannot be written.
  }
  return matches;
}

}  // namespace megalith
