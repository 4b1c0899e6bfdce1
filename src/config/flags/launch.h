// The flags for how many ranks there are and how they find each other.
#pragma once

#include "config/flags/table.h"

namespace megalith {

inline constexpr int kUsualPort = 29500;  // torchrun's default.

struct LaunchConfig {
  std::optional<int64_t> ranks_per_node, nodes, node_rank, local_rank, master_port;
  std::optional<int64_t> fewest_nodes;  // Of --nnodes MIN:MAX, if it is below `nodes`.
  std::string master_address, hostfile;
  std::optional<bool> nccl;  // The default is NCCL on GPUs.
  double timeout_minutes = 10;
  int64_t max_restarts = 0;
  bool resume_if_saved = false, allow_slow_transport = false;
  Values ignored_causes;  // Preflight findings that only warn instead of stopping the job.
  std::string sysroot;    // The root folder that the preflight checks read, in place of /.
};

// The flag group "Launch", whose values may differ between ranks. Each function includes the one
// before it: flags for any program, for our own ranks, and for training.
void add_node_flags(FlagTable& table, LaunchConfig& config);
void add_rank_flags(FlagTable& table, LaunchConfig& config);
void add_restart_flags(FlagTable& table, LaunchConfig& config);

}  // namespace megalith
