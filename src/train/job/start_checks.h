// The checks that `train` makes before and after it builds its Job. `doctor` runs them too.
#pragma once

#include "train/job/job.h"

namespace megalith {

void check_restarts(const RunConfig& config);
// Whether this many ranks can run the layout at the global batch, which must be given.
bool can_share(const RunConfig& config, int ranks);

// Opens the files of --load, with their checksums, and looks at the outputs, as the start of the
// run does. It loads and changes nothing.
void precheck_start(const Job& job);

}  // namespace megalith
