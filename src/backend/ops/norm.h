// Norms, and the sum over tokens that gives a bias its gradient.
#pragma once

#include "backend/ops/dropout.h"

namespace megalith::op {

// sums += the sum of x's rows
struct ColumnSum {
  ConstTensor x;  // [tokens, width]
  Tensor sums;    // [width] fp32

  static constexpr std::string_view kName = "ColumnSum";
  Operands operands() const { return {input(x), in_place(sums)}; }
  void check() const { MEGALITH_CHECK(is_matrix(x) && has_form(sums, DType::kF32, x.columns())); }
};

// y = gain · (x - mean) / sqrt(variance + epsilon) + bias, where RMSNorm takes the mean as 0.
// With a branch, x + dropout(branch) is first stored in `sum` and then takes x's place.
struct Norm {
  NormKind kind = NormKind::kLayer;
  float epsilon = 0;
  ConstTensor x;       // [tokens, width]
  ConstTensor branch;  // Optional.
  Dropout dropout;
  Tensor sum;
  ConstTensor gain;  // [width]
  ConstTensor bias;  // [width]. Optional.
  Tensor y;
  Tensor stats;           // [tokens, 2] fp32: the mean, and 1 / standard deviation.
  float gain_offset = 0;  // Added to the gain.

  static constexpr std::string_view kName = "Norm";
  Operands operands() const {
    return {input(x),    input(branch), input(dropout.step), input(gain),
            input(bias), output(sum),   output(y),           output(stats)};
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_like(y, x) && has_form(stats, DType::kF32, {x.rows(), 2}));
    MEGALITH_CHECK(has_form(gain, x.type(), x.columns()) && (!bias || is_like(bias, gain)));
    MEGALITH_CHECK(!branch || (is_like(branch, x) && is_like(sum, x) && dropout.is_valid()));
  }
};

// dx = d_residual + the gradient through the norm
struct NormBackward {
  NormKind kind = NormKind::kLayer;
  ConstTensor x;  // [tokens, width]: what was normalised.
  ConstTensor gain;
  ConstTensor stats;
  ConstTensor dy;
  ConstTensor d_residual;  // Optional.
  Tensor dx;
  Tensor d_gain;  // += [width] fp32. Optional.
  Tensor d_bias;  // += [width] fp32. Optional, and only with d_gain.
  float gain_offset = 0;

  static constexpr std::string_view kName = "NormBackward";
  Operands operands() const {
    return {input(x),          input(gain), input(stats),     input(dy),
            input(d_residual), output(dx),  in_place(d_gain), in_place(d_bias)};
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_like(dy, x) && is_like(dx, x));
    MEGALITH_CHECK(!d_residual || is_like(d_residual, x));
    MEGALITH_CHECK(has_form(gain, x.type(), x.columns()) &&
                   has_form(stats, DType::kF32, {x.rows(), 2}));
    MEGALITH_CHECK(!d_gain || has_form(d_gain, DType::kF32, x.columns()));
    MEGALITH_CHECK(!d_bias || is_like(d_bias, d_gain));
  }
};

}  // namespace megalith::op
