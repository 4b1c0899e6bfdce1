#include "base/os/interrupt.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>

#include "base/log.h"
#include "base/os/job_clock.h"

namespace megalith {
namespace {

std::atomic<int> received{0}, saves_in_progress{0};
std::atomic<int64_t> received_at{0};

std::atomic<double> time_limit{INFINITY};
std::string_view notice;
std::atomic<void (*)()> forced_exit_hook{nullptr};

// A supervisor blocks these, and cannot read them while it waits to write.
bool is_stop_signal_blocked() {
  sigset_t pending;
  sigpending(&pending);
  return std::ranges::any_of(kStopSignals,
                             [&](int signal) { return sigismember(&pending, signal) == 1; });
}

int64_t milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

// Only a person's second Ctrl-C means "now". Schedulers repeat SIGTERM, and wrappers such as
// `timeout` pass on a SIGINT that the whole process group has just had.
void note(int signal) {
  constexpr int64_t kEchoMilliseconds = 1000;
  int64_t never = 0;
  received_at.compare_exchange_strong(never, milliseconds());
  int none = 0;
  if (received.compare_exchange_strong(none, signal)) {
    if (pollfd log{STDERR_FILENO, POLLOUT}; log_is_quiet() || poll(&log, 1, 0) <= 0) return;
    [[maybe_unused]] const auto written = write(STDERR_FILENO, notice.data(), notice.size());
  } else if (signal == SIGINT && milliseconds() - received_at > kEchoMilliseconds) {
    if (const auto hook = forced_exit_hook.load()) hook();
    _exit(128 + signal);
  }
}

}  // namespace

void catch_interrupts(const char* message) {
  notice = message;
  for (const int signal : kStopSignals) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Started under nohup.
    action.sa_handler = note;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

bool can_write(int fd) {
  constexpr int kPatienceMilliseconds = 1000;
  static std::atomic<bool> has_given_up;
  for (pollfd out{fd, POLLOUT};;) {
    const bool stopping = received != 0 || is_stop_signal_blocked() || job_seconds() > time_limit;
    const int ready = poll(&out, 1, has_given_up ? 0 : kPatienceMilliseconds);
    if (ready > 0 || (ready < 0 && errno != EINTR)) return true;  // The write will say why.
    if (ready == 0 && stopping) break;
  }
  has_given_up = true;
  return false;
}

void before_forced_exit(void (*last_act)()) { forced_exit_hook = last_act; }

int interrupt_signal() { return received; }
void note_stop_signal(int signal) { received = signal; }
void note_time_limit(double seconds) { time_limit = seconds; }

SaveInProgress::SaveInProgress() { ++saves_in_progress; }
SaveInProgress::~SaveInProgress() { --saves_in_progress; }
bool SaveInProgress::any() { return saves_in_progress > 0; }

}  // namespace megalith
