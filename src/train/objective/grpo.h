// Group Relative Policy Optimization (Shao et al., 2024), with TRL's defaults. Each step samples a
// group of completions for each of its prompts, scores them, and makes one update:
//
//   advantage = (reward - its group's mean) / (its group's standard deviation + 1e-4)
//   gradient  = the sum over completion tokens of -advantage · grad log p, over their number
//
// The completions come from the very weights that are updated, so there is no probability ratio to
// clip. There is no KL term, and so no reference model.
#pragma once

#include "train/objective/objective.h"

namespace megalith {

std::unique_ptr<Objective> make_grpo(const Job& job, const Model& model, StepRunner& runner);

}  // namespace megalith
