#include "io/file_watch.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <mutex>
#include <set>

namespace megalith {
namespace {

// The handler may take this lock, because a thread that holds it reads no mapping.
std::mutex watches_mutex;
std::set<FileWatch*> watches;
struct sigaction earlier_handler {};

// A writer can put the modification time back, but not the time of the last change.
uint64_t time_stamp(const struct stat& status) {
  const auto nanoseconds = [](timespec time) {
    return uint64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  };
  return nanoseconds(status.st_mtim) * 3 + nanoseconds(status.st_ctim);
}

// A blend may have thousands of files, so half of the process's descriptors are left to the rest.
Descriptor hold_open(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_PATH | O_CLOEXEC));
  rlimit limit{};
  if (!file || getrlimit(RLIMIT_NOFILE, &limit) != 0) return file;
  if (rlim_t(file.get()) >= limit.rlim_cur / 2) {
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0 || rlim_t(file.get()) >= limit.rlim_cur / 2)
      return Descriptor();
  }
  return file;
}

}  // namespace

FileWatch::FileWatch(const MappedFile& file)
    : path_(file.path()), file_(hold_open(path_)), bytes_(file.bytes()) {
  stat(path_.c_str(), &opened_);
  stamp_ = time_stamp(opened_);
  const std::lock_guard lock(watches_mutex);
  if (watches.empty()) {
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_handler);
  }
  watches.insert(this);
}

FileWatch::~FileWatch() {
  const std::lock_guard lock(watches_mutex);
  watches.erase(this);
  if (watches.empty()) sigaction(SIGBUS, &earlier_handler, nullptr);
}

void FileWatch::on_bus_error(int signal, siginfo_t* fault, void*) {
  const bool was_sent = fault->si_code <= 0;
  if (!was_sent) {
    const std::lock_guard lock(watches_mutex);
    for (FileWatch* watch : watches) {
      char* start = const_cast<char*>(watch->bytes_.data());
      if (fault->si_addr < start || fault->si_addr >= start + watch->bytes_.size()) continue;
      watch->lost_pages_ = true;
      constexpr int kZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
      if (mmap(start, watch->bytes_.size(), PROT_READ, kZeros, -1, 0) != MAP_FAILED) return;
    }
  }
  sigaction(signal, &earlier_handler, nullptr);
  raise(signal);
}

bool FileWatch::read_status(struct stat& status) const {
  if (file_) return fstat(file_.get(), &status) == 0;
  return stat(path_.c_str(), &status) == 0 && status.st_ino == opened_.st_ino &&
         status.st_dev == opened_.st_dev;
}

FileWatch::Change FileWatch::change() const {
  struct stat now {};
  const bool is_same_file = read_status(now);
  if (is_same_file && now.st_size != std::ssize(bytes_)) return Change::kNewSize;
  if (lost_pages_) return Change::kUnreadable;
  return is_same_file && time_stamp(now) != stamp_ ? Change::kNewTime : Change::kNone;
}

bool FileWatch::accept_new_time(const std::function<bool()>& is_same) {
  struct stat before {};
  if (!read_status(before) || !is_same()) return false;
  stamp_ = time_stamp(before);
  return true;
}

}  // namespace megalith
