// How many ranks there are, and how they find each other.
#pragma once

#include "config/flags.h"

namespace megalith {

struct LaunchConfig {
  std::optional<int64_t> ranks_per_node, nodes, node_rank, local_rank, master_port;
  std::string master_address, hostfile;
  std::optional<bool> nccl;  // By default, on GPUs.
  double timeout_minutes = 10;
};

// Adds the group "Launch", whose flags may differ between ranks.
void add_launch_flags(FlagTable& table, LaunchConfig& config);

}  // namespace megalith
