// The 16-bit type that a checkpoint's weights can bear.
#pragma once

#include "checkpoint/load.h"

namespace megalith {

// True of a GPT-NeoX model, unless it was trained in bf16. Pythia was trained in fp16, and bf16's
// shorter mantissa multiplies the perplexity of its 70M model by six, here as in PyTorch.
bool is_hurt_by_bf16(const Checkpoint& checkpoint);
void warn_of_precision(const Checkpoint& checkpoint, DType type);

}  // namespace megalith
