// How a job that trains for Dynamic Memory Compression follows on from the model that it loads.
#pragma once

#include "train/job/job.h"

namespace megalith {

// Whether the job's flags ask for a stage that the loaded run did not have.
bool starts_a_dmc_stage(const Job& job);

// Gives a new run the loaded model's settings and NVIDIA's recipe, where the flags leave them open.
// Refuses a run that would undo what the model has learnt.
void set_up_dmc(Job& job);

}  // namespace megalith
