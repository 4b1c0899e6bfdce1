// The logging and checks that come after a run's memory is planned and before it is allocated.
#pragma once

#include "train/job/job.h"

namespace megalith {

// Every rank calls this.
void preflight(const Job& job, const MemoryPlan& plan, Backend& backend);
// Runs a GPU's start-up check. Every rank calls this after the job's operations are prepared.
void check_training(const Job& job, Backend& backend);

// Whether every node can hold a plan that saves in the background. If not, it says so.
bool has_room_for_snapshot(World& world, const RankPlan& plan, const Backend& backend);

}  // namespace megalith
