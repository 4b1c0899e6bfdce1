// The task in which a model answers each row's prompt, and rewards judge the answers.
#pragma once

#include "eval/scored_model.h"

namespace megalith {

ModelScores score_answers(const ScoredModel& model);

}  // namespace megalith
