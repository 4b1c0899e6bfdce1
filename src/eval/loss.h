// A model's mean loss over every token of some data, in packed batches.
#pragma once

#include "checkpoint/load.h"
#include "eval/config.h"
#include "train/evaluate.h"

namespace megalith {

Evaluation evaluate_loss(EvalConfig config, const Checkpoint& checkpoint, Backend& backend);

}  // namespace megalith
