// --metrics-file and --log-completions: lines of JSON, each of which begins with its iteration.
#pragma once

#include "checkpoint/native/manifest.h"

namespace megalith {

// Appends to the metrics file, which is locked against other runs while this object lives.
class MetricsFile {
 public:
  // Rows up to `start` stay. The rest, which the run would write again, move to PATH.replaced-N.
  MetricsFile(std::string_view flag, const fs::path& path, const RunState& start);
  // Makes the constructor's checks without changing anything.
  static void precheck(std::string_view flag, const fs::path& path);

  void write(const std::string& row);

 private:
  std::optional<Descriptor> lock_;
  std::optional<FileWriter> file_;
  Descriptor stream_;  // For a pipe or terminal: polled before each write, which could block.
};

}  // namespace megalith
