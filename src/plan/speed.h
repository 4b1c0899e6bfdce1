// Estimates the time of a step from its operations and its traffic. No GPU has checked it.
#pragma once

#include "backend/gpu_models.h"
#include "train/memory/memory_plan.h"

namespace megalith {

struct Cluster {
  GpuModel gpu;
  int gpus_per_node = 8;
  double node_bandwidth = 0;  // Bytes/s between a node and the others, each way.
};

// In seconds. Traffic counts only as far as computation does not hide it.
struct StepTime {
  double compute = 0, traffic = 0, bubble = 0, offload = 0;

  double total() const { return compute + traffic + bubble + offload; }
};

// `work` and `bubble` are the average stage's, and `traffic` is the busiest rank's.
StepTime estimate_step(const MemoryPlanInput& plan_input, const WorkByOperation& work,
                       const Traffic& traffic, double bubble, int64_t trained_parameters,
                       const Cluster& cluster);

// What a step's time means for a run.
struct SpeedEstimate {
  double tokens_per_second = 0, tokens_per_gpu = 0;
  double mfu = 0;  // Of the 16-bit peak, unless the run is in fp32.
  double days = 0, gpu_hours = 0;
};
SpeedEstimate speed_of(const ModelSpec& spec, const Recipe& recipe, double step_seconds,
                       const GpuModel& gpu);

}  // namespace megalith
