// Gloo's TCP transport: the connections of one group, over which bytes are sent and received.
#pragma once

#include <memory>

#include "backend/collectives.h"
#include "comm/control/heartbeat.h"

namespace gloo::transport {
class Context;
class Device;
}  // namespace gloo::transport

namespace megalith {

// The identity and members of a group.
struct Membership {
  std::string name;          // "tensor"
  std::string key;           // The same on all members, and unique among their groups.
  std::vector<int> members;  // Global ranks.
  Partition place;
  bool is_background = false;  // As in Heartbeat::Waiting.
};

// Gloo's I/O thread and its listening address, which comes from GLOO_SOCKET_IFNAME if `may_choose`,
// and is otherwise `address`.
struct Network {
  Network(const std::string& address, bool may_choose);

  std::shared_ptr<gloo::transport::Device> device;
  std::string name;  // For the log.
};

// One group's connections. No call fails or times out: a broken connection is reported to the
// heartbeat, which ends the job.
class Connections {
 public:
  virtual ~Connections() = default;
  virtual const Membership& membership() const = 0;

  // Connects to any new `peers`, each of which must do the same. Connections are made on demand,
  // because a full mesh is too costly for a thousand ranks.
  virtual void connect(std::vector<int> peers) = 0;

  // Returns when both the send and the receive are complete; an empty one is skipped. A send
  // matches only a receive with the same tag, which must have the same size.
  virtual void transfer(const collective::SendRecv& exchange, uint64_t out_tag,
                        uint64_t in_tag) = 0;
  void transfer(const collective::SendRecv& exchange, uint64_t tag) {
    transfer(exchange, tag, tag);
  }
};

class GlooConnections final : public Connections {
 public:
  GlooConnections(Membership membership, const Network& network, Heartbeat& heartbeat);

  const Membership& membership() const override { return membership_; }
  void connect(std::vector<int> peers) override;
  void transfer(const collective::SendRecv& exchange, uint64_t out_tag, uint64_t in_tag) override;

 private:
  Membership membership_;
  Heartbeat& heartbeat_;
  std::shared_ptr<gloo::transport::Context> context_;
};

}  // namespace megalith
