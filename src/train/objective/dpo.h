// Direct Preference Optimization. Its reference model is the model that the run began from. All
// that is needed of it is the log-probability of each answer, so those are computed before the
// first step and saved with every checkpoint, and no second model is ever held.
#pragma once

#include "train/objective/objective.h"

namespace megalith {

std::unique_ptr<Objective> make_dpo(const Job& job, const Model& model, StepRunner& runner);

// Refuses a resume whose checkpoint lacks the reference, or has it for other pairs.
void check_dpo_reference(const Job& job);

}  // namespace megalith
