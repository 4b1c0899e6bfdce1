// Computes the memory and traffic of a job, and searches for parallel layouts that fit a device.
#pragma once

#include "plan/speed.h"
#include "train/memory/gpu_reserve.h"

namespace megalith {

// What each rank will run on.
struct Target {
  std::optional<GpuOptions> gpu;  // None: a CPU.
  int64_t bytes = INT64_MAX;
  Cluster cluster{kGpuModels[0], 8, 1};  // By which layouts are timed.
};

struct Plan {
  Recipe recipe;
  std::vector<RankPlan> stages;  // A stage's ranks all need the same.
  double bubble = 0;
  Traffic traffic;       // Of the rank that sends the most.
  WorkByOperation work;  // Of the rank that computes the most.
  GpuReserve reserve;    // Of the rank that needs the most.
  StepTime time;
};

Plan make_plan(const MemoryPlanInput& plan_input, const Target& target);

struct Candidate {
  Recipe recipe;
  std::string flags;
  MemoryPlan memory;  // Of the rank that needs the most, as is the next.
  GpuReserve reserve;
  bool fits = false;
  double bubble = 0;
  Traffic traffic;
  StepTime time;
};

struct Search {
  int ranks = 1;
  Target target;
  bool may_lower_micro_batch = false;  // To divide the global batch among more data ranks.
  bool tries_micro_batches = false;    // Each layout then takes its fastest, and says which.
  // Whether the flags state the global batch, whose default would change with the layout.
  bool states_global_batch = false;
  // The micro-batch that a rank would choose for its GPU. Empty if the run chooses none.
  std::function<int64_t(const MemoryPlanInput&, int rank)> micro_batch_on;
};

// The micro-batch size that the run will choose: the smallest of the stages' choices.
int64_t micro_batch_of_run(const MemoryPlanInput& plan_input, const Search& search);

// For each way to factor the number of ranks, finds the fastest choice of interleaving, ZeRO,
// recomputation and offload that fits. Recomputation that the recipe asks for is kept. Returns the
// candidates best first, or the nearest one if none fits, or none if no layout can divide the
// batch.
std::vector<Candidate> search_layouts(const MemoryPlanInput& plan_input, const Search& search);

}  // namespace megalith
