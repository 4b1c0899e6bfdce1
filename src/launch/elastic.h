// The rendezvous of the nodes of an elastic job, which decides before each start who takes part.
#pragma once

#include <map>

#include "launch/role.h"

namespace megalith {

// Every node listens for as long as the job lives, so a connection to it shows that it is alive,
// even while it is still waiting for its ranks. The first node that is alive leads.
class NodeRendezvous {
 public:
  // `can_run` says whether a number of ranks can share the job.
  NodeRendezvous(NodeRole role, int fewest, std::function<bool(int ranks)> can_run);

  struct Round {
    std::optional<NodeRole> role;  // Nothing if this node is left over.
    int number = 0;                // From 0, and the same on all nodes.
  };
  // Blocks until the nodes have met. Throws if too few come within the timeout.
  Round meet();

 private:
  struct Member {
    Endpoint endpoint;
    std::optional<Channel> channel;
  };

  std::optional<Round> follow(Channel leader, const std::string& address);
  Round lead();
  std::map<int, Member> gather_members();
  Round take_place(const std::string& leaders_address, int number);

  NodeRole role_;
  int fewest_;
  std::function<bool(int)> can_run_;
  Rendezvous first_;  // Where node 0 listens.
  Descriptor listener_;
  std::map<int, Endpoint> roster_;  // The last round's nodes, by their --node-rank.
  int next_number_ = 0;
};

}  // namespace megalith
