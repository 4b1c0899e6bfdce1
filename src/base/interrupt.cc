#include "base/interrupt.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

namespace megalith {
namespace {

std::atomic<int> received{0};

// Schedulers and wrappers repeat SIGTERM, so only a person's second Ctrl-C means "now".
void note(int signal) {
  int none = 0;
  if (received.compare_exchange_strong(none, signal)) {
    constexpr std::string_view kMessage = "\nstopping; a second Ctrl-C ends the run unsaved\n";
    [[maybe_unused]] const auto written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  } else if (signal == SIGINT) {
    _exit(128 + signal);
  }
}

}  // namespace

void catch_interrupts() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Started under nohup.
    action.sa_handler = note;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

int interrupt_signal() { return received; }

}  // namespace megalith
