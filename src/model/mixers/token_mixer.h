// The part of a block through which tokens see each other: self-attention or Gated DeltaNet.
#pragma once

#include "model/layers/linear.h"
#include "model/layers/norm.h"

namespace megalith {

// x, y and their gradients are rows of the residual stream. Like a unit, each call takes its saved
// activations from the slot.
class TokenMixer {
 public:
  virtual ~TokenMixer() = default;

  virtual void reserve_activations(const Pass& pass) const = 0;
  virtual bool needs_input(const Pass& pass) const = 0;  // Whether backward() reads x.

  virtual void forward(const Pass& pass, ConstTensor x, Tensor y) const = 0;
  virtual void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const = 0;
};

}  // namespace megalith
