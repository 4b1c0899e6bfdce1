// Formats a plan as text and as JSON.
#pragma once

#include "io/json.h"
#include "plan/planner.h"
#include "train/job/job.h"

namespace megalith {

// The answer to --device-memory or --gpu.
struct Fit {
  int64_t device_bytes = 0;
  std::vector<Candidate> candidates;
  std::optional<Cluster> cluster;  // If it was named, so that times mean something.
  std::string command;             // Trains with the best candidate.
};

std::string plan_text(const Job& job, const Plan& plan, const std::optional<Fit>& fit);
Json plan_json(const Job& job, const Plan& plan, const std::optional<Fit>& fit);

}  // namespace megalith
