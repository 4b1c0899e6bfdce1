// The tasks that go by the log-likelihood of given text.
#pragma once

#include "eval/rows.h"
#include "eval/scored_model.h"

namespace megalith {

// Each row alone, over the tokens that training would count.
ModelScores score_likelihoods(const ScoredModel& model, std::span<const EvalRow> rows);
// Whether the right choice is the likeliest, as lm-eval scores it.
ModelScores score_choices(const ScoredModel& model, std::span<const EvalRow> rows);
// Whether the chosen answer is likelier than the rejected one.
ModelScores score_preferences(const ScoredModel& model, std::span<const EvalRow> rows);

}  // namespace megalith
