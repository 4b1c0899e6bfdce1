// Plans a rank's memory by running the real training code once in a dry workspace.
#pragma once

#include "config/recipe.h"
#include "model/cache/decoder.h"
#include "train/step_runner.h"

namespace megalith {

// Everything that determines how much memory a run needs.
struct MemoryPlanInput {
  const ModelSpec& spec;
  const Recipe& recipe;
  bool loads = false, saves = false;
  bool packed = false;  // Whether a row holds several documents, each attending only to itself.
  bool saves_in_background = false, saves_optimizer = true;

  MemoryPlanInput with(const Recipe& other) const {
    return {spec, other, loads, saves, packed, saves_in_background, saves_optimizer};
  }
  ModelOptions model_options() const;
  StepShape step_shape() const;
  CacheOptions cache_options() const;  // For GRPO's rollouts.
};

struct RankPlan {
  int64_t parameters = 0;  // Of the whole model.
  StateBytes state;
  MemoryPlan memory;
  AttentionMemory attention;
  int64_t snapshot_bytes = 0;  // The part of `memory.host` for saving in the background.
};

RankPlan dry_run(const MemoryPlanInput& plan_input, int rank, Workspace& dry);

// The bytes that a rank sends in a step, assuming ring collectives.
struct Traffic {
  int64_t tensor = 0, pipeline = 0, data = 0, context = 0, expert = 0, expert_data = 0;

  int64_t total() const { return tensor + pipeline + data + context + expert + expert_data; }
};
Traffic count_traffic(const MemoryPlanInput& plan_input, int rank);

// What a rank's operations of one kind do in a step. `bytes` is the least that they read and write.
struct Work {
  int64_t calls = 0;
  double flops = 0, bytes = 0;
};
using WorkByOperation = std::map<std::string, Work>;
WorkByOperation count_work(const MemoryPlanInput& plan_input, int rank);
Work total_of(const WorkByOperation& work);

// The fraction of a step for which the average stage is idle.
double pipeline_bubble(const MemoryPlanInput& plan_input);

}  // namespace megalith
