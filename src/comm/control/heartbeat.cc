#include "comm/control/heartbeat.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <future>

#include "base/os/interrupt.h"

namespace megalith {
namespace {

using namespace std::chrono_literals;

constexpr double kPollSeconds = 0.1;
// Extra seconds, so that the coordinator, which knows more, times out first.
constexpr double kCoordinatorFirst = 2;

[[noreturn]] void sleep_for_ever() {
  while (true) pause();
}

int64_t processor_milliseconds() { return int64_t(std::clock()) / (CLOCKS_PER_SEC / 1000); }

// The signal handler's data, which is prepared in advance.
struct {
  std::atomic<int> socket = -1;
  std::array<std::string, NSIG> frames;
  std::atomic<bool> spoken = false;
} fatal_signal_report;

void report_and_die(int signal) {
  if (const int socket = fatal_signal_report.socket; socket >= 0) {
    fatal_signal_report.spoken = true;
    const std::string& frame = fatal_signal_report.frames[signal];
    send(socket, frame.data(), frame.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    poll(nullptr, 0, 600);  // The coordinator, or the rank that reports, may be in this process.
  }
  std::signal(signal, SIG_DFL);
  raise(signal);
}

}  // namespace

Heartbeat::Heartbeat(const Rendezvous& rendezvous, Channel coordinator)
    : rendezvous_(rendezvous),
      channel_(std::move(coordinator)),
      inbox_{.coordinator = {rendezvous.host}} {
  channel_.send(Message(MessageKind::kHello, rendezvous.job, rendezvous.place.count, rank(),
                        rendezvous.version, host_name(), getpid()));
  thread_ = std::thread(&Heartbeat::serve, this);
  const Waiting waiting(*this, "the rendezvous");
  std::unique_lock lock(mutex_);
  inbox_changed_.wait(lock, [&] { return inbox_.welcome; });
  address_ = local_endpoint(channel_.socket()).address;
  // On its own host, rank 0's name often resolves to loopback, which other nodes cannot reach.
  if (is_loopback(address_) && !inbox_.public_address.empty()) address_ = inbox_.public_address;
}

Heartbeat::~Heartbeat() {
  const Waiting waiting(*this, "the last barrier");
  {
    const std::lock_guard lock(mutex_);
    inbox_.leaving = true;
    channel_.send(Message(MessageKind::kLeaving));
  }
  thread_.join();
  if (fatal_signal_report.socket == channel_.socket().get()) fatal_signal_report.socket = -1;
}

void Heartbeat::post(int to, const std::string& key, std::string_view contents) {
  const std::lock_guard lock(mutex_);
  channel_.send(Message(MessageKind::kStoreValue, to, key, contents));
}

std::string Heartbeat::collect(const std::string& key) {
  std::unique_lock lock(mutex_);
  inbox_changed_.wait(lock, [&] { return inbox_.store_values.contains(key); });
  return std::move(inbox_.store_values.extract(key).mapped());
}

// The step is sent at once, so that the report is right if the rank dies between two pings.
void Heartbeat::note_step(int64_t step) {
  constexpr double kLeastGap = 0.01;
  const std::lock_guard lock(mutex_);
  count_time();
  const WaitTimes last = std::exchange(in_step_, {});
  if (is_timed())
    wait_times_ = {wait_times_.seconds + last.seconds, wait_times_.waited + last.waited};
  if (step_ < 0) first_step_ = step;
  step_ = step;
  if (clock_.now() - status_at_ > kLeastGap) send_status();
}

void Heartbeat::time_rarely() {
  constexpr int64_t kOneIn = 50;
  const std::lock_guard lock(mutex_);
  timed_every_ = kOneIn;
}

bool Heartbeat::times_this_step() {
  const std::lock_guard lock(mutex_);
  return is_timed();
}

// Must be called before each change to the waits or the step.
void Heartbeat::count_time() {
  const double now = clock_.now(), passed = now - std::exchange(counted_at_, now);
  in_step_.seconds += passed;
  if (!waits_.empty()) in_step_.waited += passed;
}

Heartbeat::Waiting::Waiting(Heartbeat& heartbeat, std::string what, bool in_background)
    : heartbeat_(heartbeat),
      waits_(in_background ? heartbeat.background_waits_ : heartbeat.waits_) {
  const std::lock_guard lock(heartbeat.mutex_);
  heartbeat.count_time();
  entry_ = waits_.emplace(waits_.end(), std::move(what), heartbeat.counted_at_);
}

Heartbeat::Waiting::~Waiting() {
  const std::lock_guard lock(heartbeat_.mutex_);
  heartbeat_.count_time();
  waits_.erase(entry_);
}

void Heartbeat::watch(Watched& watched) {
  const std::lock_guard lock(mutex_);
  watched_.push_back(&watched);
}

void Heartbeat::unwatch(Watched& watched) {
  const std::lock_guard lock(mutex_);
  watched_.remove(&watched);
}

void Heartbeat::abort_job(const Error& error) {
  send_last(Failure::of(error).as(MessageKind::kAbort));
}

void Heartbeat::report_broken_link(const std::string& what) {
  send_last(Message(MessageKind::kBrokenLink, what));
}

void Heartbeat::send_last(const Message& message) {
  {
    const std::lock_guard lock(mutex_);
    send_status();
    channel_.send(message);
  }
  sleep_for_ever();
}

void Heartbeat::announce_fatal_signals() {
  fatal_signal_report.socket = channel_.socket().get();
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGXCPU, SIGQUIT, SIGTERM,
                           SIGINT, SIGHUP, SIGUSR1, SIGUSR2}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    fatal_signal_report.frames[signal] = Message(MessageKind::kFatalSignal, signal).encoded();
    action.sa_handler = report_and_die;
    sigaction(signal, &action, nullptr);
  }
}

void Heartbeat::serve() {
  pthread_setname_np(pthread_self(), "heartbeat");
  std::unique_lock lock(mutex_);
  while (!inbox_.dismissed) {
    pollfd interest = channel_.interest();
    lock.unlock();
    await_any({&interest, 1}, kPollSeconds);
    lock.lock();
    auto failure = process_messages();
    if (!failure) continue;
    if (failure->lost == 0 && failure->others.empty() && rank() > 0) {
      // The coordinator is gone, so the other ranks cannot be asked. Give this rank a moment to
      // reach its next collective.
      lock.unlock();
      std::this_thread::sleep_for(200ms);
      lock.lock();
      failure->others = describe_ranks({{rank(), state()}});
    }
    end_process(*failure);  // The lock stays held, so the rank can start nothing new.
  }
}

std::optional<Failure> Heartbeat::process_messages() {
  while (const auto message = channel_.receive()) {
    heard_at_ = clock_.now();
    if (message->kind == MessageKind::kPing) answer_ping();
    if (auto failure = inbox_.take(*message); failure || inbox_.dismissed) return failure;
    inbox_changed_.notify_all();
  }
  inbox_.coordinator.step = step_;  // The best guess, since the ranks keep in step.
  if (!channel_.ended().empty()) return inbox_.coordinator_lost(connection_lost(channel_.ended()));
  const double silence = clock_.now() - heard_at_;
  const double timeout =
      interrupt_signal() ? std::min(rendezvous_.timeout, kSecondsToStop) : rendezvous_.timeout;
  if (silence <= timeout + kCoordinatorFirst) return std::nullopt;
  return inbox_.coordinator_lost(silent_for(silence));
}

void Heartbeat::answer_ping() {
  send_status();
  for (Watched* watched : watched_) {
    if (const auto what = watched->failure())
      channel_.send(Message(MessageKind::kBrokenLink, *what));
  }
}

RankState Heartbeat::state() {
  const Waits& waits = waits_.empty() && SaveInProgress::any() ? background_waits_ : waits_;
  if (waits.empty()) return {.step = step_};
  const auto& [what, since] = waits.front();
  return {.step = step_, .waits_in = what, .waited = clock_.now() - since};
}

void Heartbeat::send_status() {
  const RankState now = state();
  channel_.send(Message(MessageKind::kStatus, now.step, now.waits_in, int64_t(now.waited * 1000),
                        int64_t(wait_times_.seconds * 1000), int64_t(wait_times_.waited * 1000),
                        interrupt_signal(), int(SaveInProgress::any()), processor_milliseconds()));
  status_at_ = clock_.now();
}

// Nothing unwinds: other threads are blocked in collectives, or still writing to the rank's memory.
void Heartbeat::end_process(const Failure& failure) {
  // Reporting can block on a full pipe, and aborting on a broken device.
  const auto tidying = std::async(std::launch::async, [&] {
    rendezvous_.report(failure);
    for (Watched* watched : watched_) watched->abort();
  });
  // A launcher kills all ranks once one exits, so leave time for the rank that prints the report.
  std::this_thread::sleep_for(100ms);
  tidying.wait_for(3s);
  // The fatal signal will end the process.
  if (fatal_signal_report.spoken) std::this_thread::sleep_for(1s);
  _exit(int(failure.status));
}

}  // namespace megalith
