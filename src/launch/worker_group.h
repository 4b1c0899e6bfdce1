// The ranks that one process starts, and how their job ends.
#pragma once

#include "launch/role.h"

namespace megalith {

// The environments of the local ranks that are to be started.
struct WorkerGroup {
  int first_rank = 0;
  std::vector<Environment> ranks;
  Descriptor reservation{-1};  // Keeps the master's port until rank 0 listens on it.

  void set(const std::string& name, const std::string& value);
  void set_default(const std::string& name, const std::string& value);
};

// A node's ranks, with torchrun's variables set.
WorkerGroup workers_of(const NodeRole& role);
// The same for the one rank that a launcher has asked for.
WorkerGroup workers_of(const RankRole& role);

struct JobExit {
  int status = 0;
  std::optional<Failure> failure;  // The first failure.
  bool interrupted = false;
};

// Calls `attempt` again after each failure that a restart could fix, and returns the last exit
// status. It gives up after `most` restarts in which `progress` has not grown.
int with_restarts(
    int64_t most, const std::function<JobExit(int restart)>& attempt,
    const std::function<int64_t()>& progress = [] { return 0; });

}  // namespace megalith
