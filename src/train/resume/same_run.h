// Checks that a run is resumed only with its original data and tokenizer, and only by its own job.
#pragma once

#include "train/job/job.h"

namespace megalith {

// Returns a key that is the same for every start of one command, on every rank.
std::string job_key(const Settings& typed);

// For a job that resumes a run, ours or another trainer's. --allow-data-change turns these checks
// off.
void require_same_tokenizer(const Job& job);
void require_same_data(const Job& job);

// Refuses to resume if the data's paths come from the checkpoint and the data is no longer there.
void require_stored_data(const Job& job);

// Megatron stores its arguments, but on resuming reads them from the command line again. So this
// refuses to let one of our defaults replace a stored setting that the command omits.
void require_same_recipe(const Job& job);

}  // namespace megalith
