// A child process that cannot outlive its parent.
#pragma once

#include <sys/types.h>

#include "base/os/program.h"

namespace megalith {

// The descriptors that a child gets as its standard output, error and input (-1 to share ours), and
// one more that it may inherit.
struct Streams {
  int output = -1, error = -1, input = -1, inherited = -1;
};

// Starts a child, tracks its state, and kills it on destruction.
class Process {
 public:
  // The child starts with the signal dispositions that a shell would give it. In a process group of
  // its own, it gets no Ctrl-C from the terminal, and its descendants are killed with it.
  Process(const Program& program, const Environment& environment, Streams streams,
          bool own_group = false);
  Process(const Process&) = delete;
  ~Process();  // Kills the child, even if it is stopped.

  // Polls the child's state without blocking.
  void update();
  void signal(int signal) const;

  pid_t id() const { return id_; }
  bool ended() const { return exit_status_ || fatal_signal_; }
  int status() const { return exit_status_.value_or(128 + fatal_signal_); }  // A shell's $?.
  std::optional<int> exit_status() const { return exit_status_; }
  int fatal_signal() const { return fatal_signal_; }  // This and stop_signal() return 0 for none.
  int stop_signal() const { return stop_signal_; }

 private:
  pid_t id_;
  bool own_group_;
  std::optional<int> exit_status_;
  int fatal_signal_ = 0, stop_signal_ = 0;
};

}  // namespace megalith
