// The AdamW optimizer's settings, and its step on one bucket of parameters.
#pragma once

#include "params/store.h"

namespace megalith {

struct AdamSettings {
  double beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8;
  double max_norm = 1;      // 0: no clipping.
  bool decays_all = false;  // Also decay norm weights and biases.
};

struct Update {
  AdamSettings adam;
  double learning_rate = 0, weight_decay = 0;
  int64_t step = 1;                      // Successful updates, this one included.
  std::optional<double> decoupled_rate;  // Of the embedding and the head.
  // The ranges of a bucket that take that rate in their place. Optional.
  std::function<std::vector<Span>(const BucketLayout&)> decoupled_spans;

  op::AdamW::StepScalars scalars(double rate) const {
    return op::AdamW::scalars_for(step, rate, weight_decay, adam.beta1, adam.beta2);
  }
};

// Queues AdamW on this rank's shard of a bucket. It zeroes the gradients and writes new 16-bit
// weights to `updated_weights`. `factor` is op::AdamW's, and `step_scalars` has two of its
// StepScalars, the second for the ranges in `decoupled`. If they are in host memory, `queue` must
// be a CPU's.
void queue_adamw(Queue& queue, const Bucket& bucket, const AdamSettings& adam, Tensor factor,
                 Tensor step_scalars, std::span<const Span> decoupled);

}  // namespace megalith
