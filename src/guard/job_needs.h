// What a `train` command would ask of a node, from its plan.
#pragma once

#include "config/flags.h"
#include "guard/checks.h"

namespace megalith {

// Fills in the memory, the checkpoints and the paths. `needs` already says how many ranks and nodes
// there are. Throws what `plan` would.
void add_job_needs(const Settings& given, bool has_gpus, Needs& needs);

}  // namespace megalith
