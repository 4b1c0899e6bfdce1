#pragma once

#include "params/store.h"

namespace megalith {

struct AdamSettings {
  double beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8;
  double max_norm = 1;  // 0: no clipping.
};

struct Update {
  AdamSettings adam;
  double learning_rate = 0, weight_decay = 0;
  int64_t step = 1;  // Successful updates, this one included.
};

// Queues the gradients' norm, clipping and AdamW, and leaves the gradients zero. If the norm is not
// finite nothing else changes. The device decides that alone, so the host need not wait.
// loss_scale and norm: [1] fp32.
void queue_update(const ParamStore& params, const Update& update, ConstTensor loss_scale,
                  Tensor norm, Workspace& workspace);

}  // namespace megalith
