// Makes the channel that Dynamic Memory Compression takes from each head cheaper to lose.
#pragma once

#include "train/job/job.h"
#include "train/step_runner.h"

namespace megalith {

// Rotating a pair of channels by one angle, in a key head and in its queries, changes no score, and
// commutes with RoPE. So this rotates the last channel's pair until the queries lie along its other
// channel, as measured on the first samples. A norm's gains would not commute, so a model with
// norms on its queries and keys stays as it is. Returns false if it was interrupted.
bool rotate_last_channels(const Job& job, const Model& model, StepRunner& runner);

}  // namespace megalith
