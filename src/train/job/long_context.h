// Gives a loaded model a longer context.
#pragma once

#include "train/job/job.h"

namespace megalith {

// If the run is longer than the model or the resumed run was, the rotary flags change the model and
// its config.json. Otherwise they stay what they are elsewhere: a check that the model has them.
void lengthen_context(Job& job);

}  // namespace megalith
