// The start of a training run.
#pragma once

#include "train/job/job.h"

namespace megalith {

// Logs the run's summary, initialises or loads the weights, and returns the state to start from.
RunState start_run(const Job& job, const Model& model);

// Gives a resumed run the amax history in its checkpoint, if there is one.
void resume_fp8(const Job& job, AmaxHistory& history);

}  // namespace megalith
