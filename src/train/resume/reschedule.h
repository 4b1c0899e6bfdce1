// A learning-rate schedule that changes in the middle of a run.
#pragma once

#include "train/job/job.h"

namespace megalith {

// Takes out of a resumed run's settings the stored lengths that a new schedule does not inherit.
void drop_old_schedule(Job& job);

// A recipe turns steps into samples at its own global batch. If the steps so far had another, this
// makes the run and its decay still end at the step, or the sample, that the flags name.
void count_earlier_batches(const RunConfig& config, const RunState& state, Recipe& recipe);

// Decides whether the schedule begins anew here, or did so earlier, and adjusts the recipe. It logs
// the rate before and after any change.
std::optional<LrRestart> reschedule(Job& job);

}  // namespace megalith
