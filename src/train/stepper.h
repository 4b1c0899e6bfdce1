// One step on the device: a global batch in, a loss and a gradient norm out, and one wait.
#pragma once

#include "data/dataset.h"
#include "model/model.h"
#include "optim/adamw.h"

namespace megalith {

struct StepShape {
  int64_t sequence_length = 0;
  int64_t micro_batch = 1;
  int64_t global_batch = 1;  // The largest that a step will have.
  int64_t recomputed = 0;    // How many leading blocks run their forward pass twice.
};

// What a backward pass needs besides the data.
struct StepNoise {
  DropoutRates dropout;
  uint32_t seed = 0, step = 0;
};

struct StepResult {
  double loss = 0;       // The mean over the counted tokens.
  double tokens = 0;     // How many counted.
  double grad_norm = 0;  // Before clipping; not finite if the update was skipped.
};

// A step is stage(), then queue_loss() or queue_gradients() and queue_update(), then finish().
// Only stage() and finish() touch host memory, so the rest also runs in a dry workspace.
class Stepper {
 public:
  Stepper(const Model& model, const StepShape& shape);

  const StepShape& shape() const { return shape_; }

  void stage(const Dataset& data, int64_t first, int64_t samples, double loss_scale = 1);

  // Both give up between micro-batches if the run is interrupted, and then return false.
  bool queue_loss();
  bool queue_gradients(const StepNoise& noise);
  void queue_update(const Update& update);

  StepResult finish();

 private:
  struct Inputs {
    Tensor tokens, labels, positions, first_key, weights;
  };
  struct Scalars {
    Tensor loss_scale, loss, norm;
  };

  template <typename Body>
  bool for_each_micro_batch(const Body& body);
  void forward_and_backward(const Batch& batch, Arena& slot) const;

  const Model& model_;
  Workspace& workspace_;
  StepShape shape_;
  Inputs staged_;  // The global batch, on the host.
  Scalars host_, device_;
  int64_t samples_;
  double counted_ = 0;
  bool packed_ = false;  // Whether any token is kept from the start of its sequence.
};

}  // namespace megalith
