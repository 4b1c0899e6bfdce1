// The world of a job whose ranks connect over TCP.
#pragma once

#include "comm/control/coordinator.h"
#include "comm/transport/gloo_connections.h"
#include "comm/world.h"

namespace megalith {

enum class Transport { kGloo, kNccl };

// The constructor returns when all ranks have joined, and the destructor when all are leaving. If
// the job fails in between, the process exits with one report.
class TcpWorld final : public World {
 public:
  explicit TcpWorld(Rendezvous rendezvous);

  // Chooses the transport for device groups; the host group always uses Gloo. `connected` is called
  // once NCCL has made its first group, and so has chosen its network.
  void use(Transport transport, std::function<void()> connected = {}) {
    transport_ = transport;
    connected_ = std::move(connected);
  }

  Group& host() override { return *host_; }
  std::unique_ptr<Group> make_group(std::string_view name, const std::vector<int>& members,
                                    Backend& device) override;
  std::unique_ptr<World> for_background(std::string_view name) override;
  std::vector<std::string> gather(const std::string& text) override;
  void note_step(int64_t step) override { heartbeat_.note_step(step); }
  [[noreturn]] void abort_job(const Error& error) override { heartbeat_.abort_job(error); }

  void announce_fatal_signals() { heartbeat_.announce_fatal_signals(); }
  const std::string& network_name() const { return network_->name; }

 private:
  Membership register_group(std::string_view name, const std::vector<int>& members);
  GlooConnections& link(Membership membership);

  Rendezvous rendezvous_;
  Transport transport_ = Transport::kGloo;
  std::function<void()> connected_;
  std::map<std::vector<int>, int> groups_made_;  // How many groups each set of members has made.
  // These outlive the heartbeat's last barrier, so that no peer sees a connection close early.
  std::optional<Network> network_;
  std::list<GlooConnections> links_;
  std::unique_ptr<Coordinator> coordinator_;  // Only on rank 0.
  Heartbeat heartbeat_;
  std::unique_ptr<Group> host_;
};

}  // namespace megalith
