#pragma once

#include <string>
#include <string_view>

#include "base/file.h"

namespace megalith {

// A buffered file that has no name until it is finished, so that even SIGKILL leaves nothing
// behind. Where the file system has no such files (NFS), it is DESTINATION.*.partial meanwhile.
class ScratchFile {
 public:
  // `destination` chooses the disk, and names the file in errors.
  explicit ScratchFile(fs::path destination);
  ScratchFile(const ScratchFile&) = delete;
  ~ScratchFile();

  void append(std::string_view bytes);
  template <typename T>
  void append_value(T value) {
    append(as_chars(std::span(&value, 1)));
  }
  MappedFile map();  // What was appended so far.

  // Publishing takes two steps, so that a full disk is met before anything is replaced.
  void sync();
  void rename_to_destination();

  const fs::path& destination() const { return destination_; }
  // How another process of this user on this machine can open it, until it is renamed or closed.
  std::string shared_path() const;

 private:
  void write_now(std::string_view bytes);
  void flush();
  std::string path() const;

  fs::path destination_;
  fs::path partial_;
  bool named_ = false;
  Descriptor file_;
  std::string buffer_;
};

}  // namespace megalith
