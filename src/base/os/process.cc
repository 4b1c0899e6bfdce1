#include "base/os/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/progress.h"

namespace megalith {

Process::Process(const Program& program, const Environment& environment, Streams streams,
                 bool own_group)
    : own_group_(own_group) {
  const Execution execution(program, environment);
  const pid_t parent = getpid();
  id_ = fork();
  if (id_ < 0) {
    refuse("cannot start {}: {}; lower --nproc-per-node or raise `ulimit -u`", program.words.at(0),
           std::strerror(errno));
  }
  if (id_ > 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  if (own_group) setsid();
  if (streams.input >= 0) dup2(streams.input, STDIN_FILENO);
  if (streams.output >= 0) dup2(streams.output, STDOUT_FILENO);
  if (streams.error >= 0) dup2(streams.error, STDERR_FILENO);
  if (streams.inherited >= 0) fcntl(streams.inherited, F_SETFD, 0);
  execution.become();
}

// A child that is stuck in a driver cannot be reaped, and must not hang this process too.
Process::~Process() {
  constexpr double kPatience = 5;
  signal(SIGKILL);
  if (own_group_) kill(-id_, SIGKILL);
  for (const Stopwatch clock; !ended() && clock.seconds() < kPatience; update()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Process::update() {
  for (int status = 0; !ended() && waitpid(id_, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0;) {
    stop_signal_ = WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
    if (WIFEXITED(status)) exit_status_ = WEXITSTATUS(status);
    if (WIFSIGNALED(status)) fatal_signal_ = WTERMSIG(status);
  }
}

void Process::signal(int signal) const {
  if (!ended()) kill(id_, signal);
}

}  // namespace megalith
