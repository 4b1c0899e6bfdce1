// A rank's shard of the training state under ZeRO. It gathers weights, reduces gradients and runs
// the optimizer step.
#pragma once

#include "optim/adamw.h"
#include "zero/gradient_reducer.h"
#include "zero/weight_gatherer.h"

namespace megalith {

// Combines the weight gatherer and the gradient reducer with the update that lies between them.
class ShardedState {
 public:
  ShardedState(const ParamStore& params, const Mesh& mesh);

  // Queues the gradient norm, clipping and AdamW, and leaves the gradients zero. If the norm is not
  // finite, the update is skipped. The device makes that decision, so the host need not wait unless
  // the optimizer is offloaded. loss_scale and norm: [1] fp32.
  void queue_update(const Update& update, ConstTensor loss_scale, Tensor norm);
  // For when the master weights have been loaded or edited. It makes the trained FP8 weights.
  void queue_first_weights();

  WeightGatherer weights;
  GradientReducer gradients;

 private:
  const ParamStore& params_;
  const Mesh& mesh_;
  Tensor host_scalars_, scalars_;  // op::AdamW::StepScalars, and its copy on the device.
};

}  // namespace megalith
