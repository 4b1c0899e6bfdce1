// The `eval` command.
#pragma once

#include "eval/config.h"
#include "eval/scores.h"

namespace megalith {

// Scores --load, and then any --compare on the same rows. Only one is in memory at a time.
std::vector<ModelScores> evaluate_models(EvalConfig config, const Settings& typed,
                                         Backend& backend);

}  // namespace megalith
