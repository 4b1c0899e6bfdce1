#include "io/scratch_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "base/error.h"

namespace megalith {

ScratchFile::ScratchFile(fs::path destination)
    : destination_(std::move(destination)),
      // Not the process id, which repeats from one container to the next.
      partial_(fmt::format("{}.{:08x}.partial", destination_.string(), std::random_device()())) {
  const fs::path folder = fs::absolute(destination_).parent_path();
  file_ = Descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  if (file_.get() >= 0 && access(path().c_str(), R_OK) == 0) return;
  const int fd = open(partial_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
  if (fd < 0) fail_on_file("write", destination_, errno);
  file_ = Descriptor(fd);
  named_ = true;
}

ScratchFile::~ScratchFile() {
  if (named_) unlink(partial_.c_str());
}

std::string ScratchFile::path() const {
  return named_ ? partial_.string() : fmt::format("/proc/self/fd/{}", file_.get());
}

std::string ScratchFile::shared_path() const {
  return named_ ? fs::absolute(partial_).string()
                : fmt::format("/proc/{}/fd/{}", getpid(), file_.get());
}

void ScratchFile::append(std::string_view bytes) {
  constexpr size_t kBuffer = 1 << 18;
  if (buffer_.size() + bytes.size() > kBuffer) flush();
  bytes.size() > kBuffer ? write_now(bytes) : void(buffer_ += bytes);
}

void ScratchFile::write_now(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_on_file("write", destination_, errno);
    if (count > 0) bytes.remove_prefix(count);
  }
}

void ScratchFile::flush() {
  write_now(buffer_);
  buffer_.clear();
}

MappedFile ScratchFile::map() {
  flush();
  return MappedFile(path());
}

void ScratchFile::sync() {
  flush();
  if (fsync(file_.get()) != 0) fail_on_file("write", destination_, errno);
  if (named_) return;
  if (linkat(AT_FDCWD, path().c_str(), AT_FDCWD, partial_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_on_file("write", partial_, errno);
  }
  named_ = true;
}

void ScratchFile::rename_to_destination() {
  MEGALITH_CHECK(named_ && buffer_.empty());
  if (rename(partial_.c_str(), destination_.c_str()) != 0) {
    fail_on_file("replace", destination_, errno);
  }
  named_ = false;
}

}  // namespace megalith
