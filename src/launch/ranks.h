// Runs a command as the ranks of a job, however they are to be started.
#pragma once

#include "comm/world.h"
#include "config/flags/common.h"
#include "config/flags/launch.h"

namespace megalith {

// One rank's work. Returns its exit status.
using RankMain = std::function<int(World& world, Backend& device)>;

// Call this before the flags are parsed, so that only one rank logs messages about them.
void silence_other_ranks();

// Calls `main` if this process is a rank or alone; else starts the ranks, as copies of this
// process, and waits for them. Returns the exit status. Whatever `main` throws is reported once for
// the job. The report of a lost rank names the last checkpoint in `save`. A job with a range
// of nodes needs `can_run`, which says whether a number of ranks can share it.
int launch_ranks(const LaunchConfig& launch, const CommonConfig& common, const RankMain& main,
                 const std::string& save = "", const std::function<bool(int ranks)>& can_run = {});

// Reports an error in the flags. If this process is a launcher's rank and can reach the others, it
// ends all of them with one report. Otherwise it returns.
void refuse_together(const Error& error);

}  // namespace megalith
