// Resumes a run that Megatron, DeepSpeed or GPT-NeoX began.
#pragma once

#include "checkpoint/load.h"
#include "config/dialects/resolution.h"
#include "config/recipe.h"

namespace megalith {

// Returns the user's flags in the form in which they are compared with the loaded model.
Settings flags_to_confirm(const Checkpoint& source, const Resolution& given);

// Returns the checkpoint's foreign_state(). Sample counts that its files lack are computed from the
// recipe.
RunState state_to_continue(const Checkpoint& source, const Recipe& recipe);

// Returns the checkpoint's Adam state. If that cannot be read, refuses and says how to continue
// without it.
AdamState require_adam(const Checkpoint& source);

// Loads the checkpoint's weights and Adam state, and copies Adam's step count and the loss scale
// into `state`.
void continue_optimizer(const Checkpoint& source, const Model& model, const Recipe& recipe,
                        RunState& state);

}  // namespace megalith
