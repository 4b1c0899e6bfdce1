// Next-token prediction while a model learns Dynamic Memory Compression.
#pragma once

#include "train/objective/objective.h"

namespace megalith {

std::unique_ptr<Objective> make_dmc_retrofit(const Job& job, const Model& model,
                                             StepRunner& runner);

}  // namespace megalith
