// The micro-batch that suits a GPU's memory.
#pragma once

#include "train/rehearsal.h"

namespace megalith {

// For one rank with `free_bytes`, found by dry runs. It divides the rank's share of every global
// batch. It is larger than the recipe's where that leaves room to spare, and smaller only where the
// recipe's does not fit and a smaller one does.
int64_t fitting_micro_batch(const Blueprint& blueprint, int rank, int64_t free_bytes,
                            bool may_grow);

}  // namespace megalith
