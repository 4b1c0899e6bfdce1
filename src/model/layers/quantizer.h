// Casts the operands of a linear layer's matmuls to FP8. Such a matmul sums along the rows of both
// its operands, so the backward pass needs some of them transposed:
//
//   y = x·Wᵀ            rows(x) and rows(W)
//   dx = dy·W           rows(dy) and columns(W)
//   dW = dyᵀ·x          columns(dy) and columns(x)
#pragma once

#include "model/unit.h"

namespace megalith {

// One operand's casts, which write to the scratch arena. If the matmul is not in FP8, each method
// returns its argument, untransposed.
class Quantizer {
 public:
  enum class Operand { kInput, kGradient, kWeight };
  // `amax` is [1] fp32, where measure() writes and the casts then read. With the forward pass's,
  // the backward pass repeats its casts.
  Quantizer(const Pass& pass, Param weight, Operand operand, Tensor amax);

  // Finds the amax, if the recipe wants this tensor's own. If x is this rank's rows of the residual
  // stream, the ranks agree on one, so that their rows can be gathered in FP8.
  void measure(ConstTensor x, bool is_stream = false) const;

  // x may be in FP8 already. `parts` is as in scales_shape().
  ConstScaled rows(const ConstScaled& x, int parts = 1) const;
  ConstScaled columns(const ConstScaled& x) const;
  // Both in one pass over x. The second is absent unless it is wanted.
  std::pair<ConstScaled, ConstScaled> rows_and_columns(const ConstScaled& x, bool wants_columns,
                                                       int parts = 1) const;
  // Whether columns() can be made from rows(), without a second rounding.
  bool can_transpose() const { return casts_columns_ && scaling_ != Scaling::kVector; }

  // Under delayed scaling the scale is known before the tensor is, so the activation that makes it
  // can write FP8 directly. Returns that operation, not yet run.
  std::optional<op::Quantize> fused_with(const op::Activation& activation) const;
  std::optional<op::Quantize> fused_with(const op::ActivationBackward& activation) const;

 private:
  Scaled take(Shape shape, int parts = 1) const;
  op::Quantize cast(ConstTensor x, Scaled out, Scaled transposed = {}) const;

  const Pass& pass_;
  bool casts_rows_ = false, casts_columns_ = false;
  DType type_ = DType::kE4M3;
  Scaling scaling_ = Scaling::kTensor;
  Tensor measured_, seen_;
  ConstTensor delayed_;
};

}  // namespace megalith
