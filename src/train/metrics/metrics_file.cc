#include "train/metrics/metrics_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/os/interrupt.h"
#include "checkpoint/disk.h"
#include "io/json.h"

namespace megalith {
namespace {

// The length in bytes of the rows that precede the first row that the run will write again.
size_t rows_to_keep(std::string_view text, const RunState& start) {
  constexpr size_t kLongestRow = 1 << 24;
  for (size_t kept = 0;;) {
    const size_t length = text.substr(kept, kLongestRow).find('\n');
    if (length == text.npos) return kept;  // Half a row, or none.
    const Json row = Json::parse(text.substr(kept, length), nullptr, /*allow_exceptions=*/false);
    const bool owed =
        (start.owes_validation || start.iteration == 0) && row.contains("validation_loss");
    if (row.contains("iteration") && row["iteration"] > start.iteration - owed) return kept;
    kept += length + 1;
  }
}

// Standard output and error count as streams even if redirected to a file, as others write there
// too.
bool is_stream(const fs::path& path) {
  std::error_code closed;
  return !fs::is_regular_file(path) || fs::equivalent(path, "/proc/self/fd/1", closed) ||
         fs::equivalent(path, "/proc/self/fd/2", closed);
}

void require_ours(std::string_view flag, const fs::path& path, bool is_taken) {
  if (is_taken) refuse("another run is writing {} {}; name another", flag, path.string());
  constexpr std::string_view kRowStart = "{\"iteration\":";
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string head(kRowStart.size(), '\0');
  head.resize(std::max<ssize_t>(0, read(file.get(), head.data(), head.size())));
  if (!kRowStart.starts_with(head))
    refuse("{} {} holds something other than metrics or completions; name a new file", flag,
           path.string());
}

}  // namespace

void MetricsFile::precheck(std::string_view flag, const fs::path& path) {
  if (fs::is_directory(path)) fail_on_file("write", path, EISDIR);
  if (!is_stream(path)) require_ours(flag, path, is_locked(path));
}

MetricsFile::MetricsFile(std::string_view flag, const fs::path& path, const RunState& start) {
  make_folders(path.parent_path());
  file_.emplace(path, FileWriter::Mode::kAppend);
  if (!fs::is_regular_file(path)) stream_ = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (is_stream(path)) return;
  lock_ = try_lock(path);
  require_ours(flag, path, !lock_);
  const MappedFile old(path);
  const size_t kept = rows_to_keep(old.bytes(), start);
  if (const std::string_view rest = old.bytes().substr(kept); rest.find('\n') != rest.npos) {
    const fs::path aside = unused_path(path.string() + ".replaced-");
    write_file_atomically(aside, rest);
    info("{}: the rows after iteration {} are replaced, and kept in {}", path.string(),
         start.iteration, aside.string());
  }
  fs::resize_file(path, kept);
}

void MetricsFile::write(const std::string& row) {
  if (!stream_ || can_write(stream_.get())) file_->write(row + "\n");
}

}  // namespace megalith
