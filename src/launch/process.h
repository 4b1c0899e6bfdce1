// A child process that cannot outlive its parent.
#pragma once

#include <sys/types.h>

#include "base/file.h"
#include "launch/launchers.h"

namespace megalith {

struct Program {
  fs::path path;
  std::vector<std::string> words;  // Its name first.
};

class Process {
 public:
  // It gets the standard streams and `inherited`, and signals as a shell would leave them.
  Process(const Program& program, const Environment& environment, const Descriptor& inherited);
  Process(const Process&) = delete;
  ~Process();  // Kills it, stopped or not.

  // Collects what the kernel has to tell. Never blocks.
  void update();
  void signal(int signal) const;

  pid_t id() const { return id_; }
  bool ended() const { return exit_status_ || fatal_signal_; }
  std::optional<int> exit_status() const { return exit_status_; }
  int fatal_signal() const { return fatal_signal_; }  // These two are 0 for none.
  int stop_signal() const { return stop_signal_; }

 private:
  pid_t id_;
  std::optional<int> exit_status_;
  int fatal_signal_ = 0, stop_signal_ = 0;
};

}  // namespace megalith
