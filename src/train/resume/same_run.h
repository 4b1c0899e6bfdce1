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
// Its parts. `digest` and `size` describe the training data, as in the Manifest.
void require_same_files(const Job& job, const std::string& digest, const std::string& size);
void require_same_weights(const Job& job);
void accept_or_refuse(const Job& job, const std::string& change);  // By --allow-data-change.

// Refuses to resume if the data's paths come from the checkpoint and the data is no longer there.
void require_stored_data(const Job& job);

// Megatron stores its arguments, but on resuming reads them from the command line again. So this
// refuses to let one of our defaults replace a stored setting that the command omits.
void require_same_recipe(const Job& job);

}  // namespace megalith
