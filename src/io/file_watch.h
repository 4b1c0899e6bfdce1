// Notices that a mapped file is rewritten or cut short while it is being read.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <functional>

#include "base/file.h"

namespace megalith {

// While this lives, a page that the file has lost reads as zeros, where it would end the process
// with SIGBUS. So nothing that was read may be used before change() has been asked.
class FileWatch {
 public:
  explicit FileWatch(const MappedFile& file);
  FileWatch(const FileWatch&) = delete;
  ~FileWatch();

  enum class Change {
    kNone,     // The file may have been deleted or replaced, since a mapping keeps the old one.
    kNewTime,  // It was written to, or only touched or renamed.
    kNewSize,
    kUnreadable,  // A page could not be read.
  };
  Change change() const;
  // Takes the file's present time for its own if `is_same` says so of the content.
  bool accept_new_time(const std::function<bool()>& is_same);

  const fs::path& path() const { return path_; }

 private:
  static void on_bus_error(int signal, siginfo_t* fault, void* context);

  bool read_status(struct stat& status) const;  // False if the file cannot be found any more.

  fs::path path_;
  Descriptor file_;  // It follows the file to any new name. Empty if descriptors are scarce.
  std::string_view bytes_;
  struct stat opened_ {};
  std::atomic<uint64_t> stamp_;
  std::atomic<bool> lost_pages_ = false;
};

}  // namespace megalith
