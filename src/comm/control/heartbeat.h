// A rank's connection to the coordinator.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "comm/control/inbox.h"
#include "comm/control/rendezvous.h"

namespace megalith {

// Serves the connection on its own thread, whatever the rank is doing. It holds the only timeout:
// every other wait is unbounded and is registered here. When the job fails, this thread ends the
// process.
class Heartbeat {
  // Each wait's name and start time, oldest first.
  using Waits = std::list<std::pair<std::string, double>>;

 public:
  // Returns when all the ranks have joined.
  Heartbeat(const Rendezvous& rendezvous, Channel coordinator);
  // Returns when all ranks are leaving, so that a normal exit is not mistaken for a crash.
  ~Heartbeat();

  int rank() const { return rendezvous_.place.index; }
  // The address at which other ranks reach this one.
  const std::string& address() const { return address_; }

  // The key-value store through which groups are set up. Each key is posted once and collected
  // once.
  void post(int to, const std::string& key, std::string_view contents);
  std::string collect(const std::string& key);

  void note_step(int64_t step);
  // If timing a wait would stall the device, only an occasional step is timed.
  void time_rarely();
  bool times_this_step();

  // Registers, for its lifetime, that the rank waits in `what`, and starts the timeout. It may be
  // used on any thread. A wait in the background counts only while the rank is held up by a save.
  class Waiting {
   public:
    Waiting(Heartbeat& heartbeat, std::string what, bool in_background = false);
    Waiting(const Waiting&) = delete;
    ~Waiting();

   private:
    Heartbeat& heartbeat_;
    Waits& waits_;
    Waits::iterator entry_;
  };

  // A library's connections, which may fail asynchronously and should be aborted before an exit.
  struct Watched {
    virtual ~Watched() = default;
    virtual std::optional<std::string> failure() = 0;
    virtual void abort() = 0;
  };
  void watch(Watched& watched);
  void unwatch(Watched& watched);

  // These block until the coordinator reports the failure, which ends the process.
  [[noreturn]] void abort_job(const Error& error);
  [[noreturn]] void report_broken_link(const std::string& what);

  // Installs handlers that report a fatal signal before the process dies. Only one Heartbeat in a
  // process may call this.
  void announce_fatal_signals();

 private:
  void serve();
  std::optional<Failure> process_messages();
  void answer_ping();
  RankState state();
  void count_time();
  bool is_timed() const { return step_ > first_step_ && step_ % timed_every_ == 0; }
  void send_status();
  [[noreturn]] void send_last(const Message& message);
  [[noreturn]] void end_process(const Failure& failure);

  const Rendezvous& rendezvous_;
  std::string address_;

  std::mutex mutex_;  // Guards all the members below.
  std::condition_variable inbox_changed_;
  Channel channel_;
  AwakeClock clock_;
  double heard_at_ = 0, status_at_ = 0;
  Inbox inbox_;
  // The first step is atypical and is not timed.
  int64_t step_ = -1, first_step_ = -1, timed_every_ = 1;
  WaitTimes wait_times_, in_step_;  // The totals before this step, and within it.
  double counted_at_ = 0;
  Waits waits_, background_waits_;
  std::list<Watched*> watched_;
  std::thread thread_;
};

}  // namespace megalith
