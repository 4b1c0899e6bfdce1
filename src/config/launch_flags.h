// How many ranks there are, and how they find each other.
#pragma once

#include "config/flags.h"

namespace megalith {

struct LaunchConfig {
  std::optional<int64_t> ranks_per_node, nodes, node_rank, local_rank, master_port;
  std::string master_address, hostfile;
  std::optional<bool> nccl;  // By default, on GPUs.
  double timeout_minutes = 10;
  int64_t max_restarts = 0;
  bool allow_slow_transport = false;
  Values ignored_causes;  // Findings of the checks before the start, which then only warn.
  std::string sysroot;    // Where those checks look, in place of /.
};

// Adds the group "Launch", whose flags may differ between ranks.
void add_launch_flags(FlagTable& table, LaunchConfig& config);

}  // namespace megalith
