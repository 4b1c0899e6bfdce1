// Runs another program as a node's ranks, and diagnoses it from outside: by its output, its exit
// status and what its processes wait on.
#pragma once

#include "base/os/process.h"
#include "launch/worker_group.h"

namespace megalith {

struct WatchOptions {
  // kAuto stops a job only if it certainly cannot continue.
  enum class OnStall { kAuto, kReport, kStop };

  double stall_seconds = 300;  // 0 for never.
  OnStall on_stall = OnStall::kAuto;
  std::string log_folder;
  std::string about;  // A description of the job, for the first line of each log.
};

// Returns when no process of the job is left, and has reported its failure.
JobExit watch(const Program& program, WorkerGroup workers, const WatchOptions& options);

}  // namespace megalith
