// Treats Ctrl-C and SIGTERM as a request to stop at the next safe point.
#pragma once

#include <array>
#include <csignal>

namespace megalith {

// Ctrl-C, a closed terminal, and the warnings of Slurm, PBS, LSF, Grid Engine and `ulimit -t`.
inline constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

// Waits until `fd` is writable, and returns whether it is. After a stop signal it waits at most one
// more second in total, so that a stuck reader cannot keep a run from being saved.
bool can_write(int fd);

// Installs handlers that record and log the stop signals. A second Ctrl-C ends the process at once.
void catch_interrupts(const char* message = "\nstopping; a second Ctrl-C ends the run unsaved\n");

// A second Ctrl-C calls this, inside the signal handler, before it ends the process.
void before_forced_exit(void (*last_act)());

// The signal that arrived, or 0.
int interrupt_signal();

// Other reasons for can_write() to stop waiting: a signal that a supervisor has read from its
// signalfd, and a job_seconds() past this limit.
void note_stop_signal(int signal);
void note_time_limit(double seconds);

// After a stop signal, how long the other ranks wait for one that is stuck. Schedulers kill a job
// some 30 s after their warning, and its report must come before that.
inline constexpr double kSecondsToStop = 20;

// While an instance exists, this rank is not considered stuck, since a checkpoint can take long.
class SaveInProgress {
 public:
  SaveInProgress();
  SaveInProgress(const SaveInProgress&) = delete;
  ~SaveInProgress();

  static bool any();
};

}  // namespace megalith
