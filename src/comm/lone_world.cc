#include "comm/lone_world.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <csignal>

#include "base/log.h"
#include "base/os/interrupt.h"
#include "base/strings.h"
#include "comm/control/failure.h"
#include "comm/transport/socket.h"

namespace megalith {
namespace {

// The pieces of the report are prepared in advance, since a signal handler cannot allocate.
struct {
  std::string who;
  std::array<std::string, NSIG> what;
} obituary;

// What the process shares with its watcher.
struct Pulse {
  std::atomic<int64_t> step = -1;
  std::atomic<bool> is_explained = false;  // Its end needs no report.
};
Pulse unwatched;
Pulse* pulse = &unwatched;

void explain_end() { pulse->is_explained = true; }

void end_quietly(int signal) {
  explain_end();
  raise(signal);
}

// No handler sees SIGKILL, which is how the kernel ends a process that is out of memory. So a child
// waits for the pipe to close.
[[noreturn]] void watch_parent(int alive, RankState parent) {
  prctl(PR_SET_NAME, "megalith-watch");
  for (const int signal : kStopSignals) std::signal(signal, SIG_IGN);
  dup2(alive, STDIN_FILENO);
  close(STDOUT_FILENO);
  closefrom(STDERR_FILENO + 1);
  const OomWatch kills;
  for (char nothing = 0; read(STDIN_FILENO, &nothing, 1) < 0 && errno == EINTR;) {
  }
  if (!pulse->is_explained) {
    parent.step = pulse->step;
    Failure failure{.who = name_rank(0, parent), .lost = 0};
    kills.explain(SIGKILL, failure);
    failure.log(128 + SIGKILL);
  }
  _exit(0);
}

void print_obituary(int signal) {
  const auto say = [](std::string_view text) {
    [[maybe_unused]] const auto written = write(STDERR_FILENO, text.data(), text.size());
  };
  say(obituary.who);
  if (std::array<char, 20> digits{}; pulse->step >= 0) {
    say(" in step ");
    say({digits.data(), std::to_chars(digits.begin(), digits.end(), pulse->step.load()).ptr});
  }
  say(obituary.what[signal]);
  end_quietly(signal);
}

}  // namespace

LoneWorld::LoneWorld() {
  const RankState self{host_name(), getpid()};
  void* shared =
      mmap(nullptr, sizeof(Pulse), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (std::array<int, 2> ends{}; shared != MAP_FAILED && pipe2(ends.data(), O_CLOEXEC) == 0) {
    const Descriptor theirs(ends[0]);
    alive_ = Descriptor(ends[1]);
    pulse = new (shared) Pulse;
    if (watcher_ = fork(); watcher_ == 0) watch_parent(theirs.get(), self);
  }
  before_forced_exit(explain_end);
  std::atexit(explain_end);
  // Whoever sends one of these, before the run catches them, knows why it ends.
  for (const int signal :
       {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGQUIT, SIGPIPE, SIGALRM, SIGXFSZ}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = end_quietly;
    action.sa_flags = SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }

  const std::string who = name_rank(0, self);
  obituary.who = "\nerror: " + on_one_line(who);
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGXCPU}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    obituary.what[signal] =
        fmt::format(": {}\n", killed_by(signal)) +
        error_record(cause::kNone, who + ": " + killed_by(signal), 128 + signal, 0);
    action.sa_handler = print_obituary;
    action.sa_flags = SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }
}

LoneWorld::~LoneWorld() {
  explain_end();
  if (watcher_ <= 0) return;
  kill(watcher_, SIGKILL);
  waitpid(watcher_, nullptr, 0);
}

void LoneWorld::note_step(int64_t step) { pulse->step = step; }

}  // namespace megalith
