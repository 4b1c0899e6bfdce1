// The job's control server, which runs in rank 0.
#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "comm/control/health_monitor.h"

namespace megalith {

// A thread to which every rank stays connected, rank 0 included. It admits ranks, forwards store
// values, pings every rank, and ends the job for all of them at once.
class Coordinator {
 public:
  explicit Coordinator(const Rendezvous& rendezvous);
  ~Coordinator();

  int port() const { return local_endpoint(listener_).port; }

 private:
  struct Caller {
    Channel channel;
    double since = 0;
    int rank = -1;  // -1 until the caller is admitted.
    bool gone = false;
  };

  void serve();
  void dismiss();
  void poll_sockets();
  void sweep_callers();
  void watch_socket(const Descriptor& socket, Caller* caller);
  void accept_callers();
  void read_messages(Caller& caller);
  void admit(Caller& caller, const Message& hello);
  void broadcast_message(const Message& message);

  const Rendezvous& rendezvous_;
  Descriptor listener_;
  Descriptor epoll_;  // With it, a message costs the same however many ranks there are.
  HealthMonitor monitor_;
  AwakeClock clock_;
  std::list<Caller> callers_;
  std::vector<Caller*> ranks_;  // Null before a rank joins and after it is lost.
  std::string public_address_;
  int rejected_ = 0, connected_ = 0;
  bool has_backlog_ = false;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace megalith
