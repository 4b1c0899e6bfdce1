// What a run says and checks once its memory is planned, before any is taken.
#pragma once

#include "train/job.h"

namespace megalith {

// Every rank calls this.
void preflight(const Job& job, const MemoryPlan& plan, Backend& backend);

}  // namespace megalith
