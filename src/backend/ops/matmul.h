// The matrix product, with the operations that may follow it as an epilogue.
#pragma once

#include <optional>

#include "backend/ops/fp8.h"
#include "backend/ops/norm.h"

namespace megalith::op {

// c = scale · a·b + bias + residual, or c += scale · a·b + bias.
struct MatMul {
  ConstSubmatrix a;  // [m, k], or [k, m] if transposed
  ConstSubmatrix b;  // [k, n], or [n, k] if transposed. On a CPU, may be 16-bit beside an fp32 a.
  ConstTensor bias;  // [n]. Optional; not with an fp32 c of 16-bit inputs.
  Submatrix c;       // [m, n], of the inputs' type or fp32. For FP8 inputs, bf16 or fp32.
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  float scale = 1;
  ConstTensor residual;  // Like c. Optional; not with `accumulate`.

  // For FP8 inputs. These are whole matrices whose rows run along k, so only b is transposed. They
  // are not both E5M2, or both scaled by blocks, and tensor scaling does not meet the other kinds.
  struct Fp8 {
    ConstTensor a_scales, b_scales;
    Scaling a_scaling, b_scaling;
    bool fast_accumulation = false;  // Lets a GPU keep fewer bits of its sums.
  };
  std::optional<Fp8> fp8;

  // The epilogue: at most one of these follows, in the same pass over memory where that is
  // possible.
  std::optional<Activation> activation;                   // Its x is c.
  std::optional<ActivationBackward> activation_backward;  // Its dy is c, which is left undefined.
  std::optional<ColumnSum> bias_gradient;                 // Its x is a transposed a.

  int64_t depth() const { return transpose_b ? b.columns() : b.rows(); }  // k
  int64_t width() const { return c.columns(); }                           // n
  ConstScaled scaled_a() const { return {a.whole(), fp8->a_scales, fp8->a_scaling}; }
  ConstScaled scaled_b() const { return {b.whole(), fp8->b_scales, fp8->b_scaling}; }

  static constexpr std::string_view kName = "MatMul";
  Operands operands() const {
    Operands all{input(a), input(b), input(bias), input(residual)};
    if (fp8) all.insert(all.end(), {input(fp8->a_scales), input(fp8->b_scales)});
    if (const auto& next = activation_backward) {
      all.insert(all.end(), {scratch(c), input(next->x), output(next->dx), output(next->y)});
    } else {
      all.push_back(accumulate ? in_place(c) : output(c));
    }
    if (activation) all.push_back(output(activation->y));
    if (bias_gradient) all.push_back(in_place(bias_gradient->sums));
    return all;
  }
  double flops() const { return 2.0 * double(c.rows() * width()) * double(depth()); }
  std::string details() const {
    return fmt::format(" {}{} {}x{}x{}{}", transpose_a ? 'T' : 'N', transpose_b ? 'T' : 'N',
                       c.rows(), width(), depth(), fp8 ? " FP8" : "");
  }
  void check_inputs() const {
    const auto has_shape = [](ConstSubmatrix t, Shape shape, bool transposed) {
      return is_matrix(t.whole()) &&
             shape == (transposed ? Shape(t.columns(), t.rows()) : Shape(t.rows(), t.columns()));
    };
    MEGALITH_CHECK(has_shape(a, {c.rows(), depth()}, transpose_a));
    MEGALITH_CHECK(has_shape(b, {depth(), width()}, transpose_b) && widens_to(b.whole(), a.type()));
  }
  void check_fp8_inputs() const {
    const auto is_whole = [&](const ConstScaled& t, int64_t rows) {
      const Shape shape(rows, depth());
      return is_fp8_matrix(t, shape) && t.scales.shape() == scales_shape(shape, t.scaling);
    };
    const auto count = [&](Scaling kind) {
      return (fp8->a_scaling == kind) + (fp8->b_scaling == kind);
    };
    MEGALITH_CHECK(!transpose_a && transpose_b && a.columns() == depth());
    MEGALITH_CHECK(is_whole(scaled_a(), c.rows()) && is_whole(scaled_b(), width()));
    MEGALITH_CHECK(a.type() == DType::kE4M3 || b.type() == DType::kE4M3);
    MEGALITH_CHECK(count(Scaling::kTensor) != 1 && count(Scaling::kBlock) < 2);
    MEGALITH_CHECK(c.type() != DType::kF16);
  }
  void check() const {
    const int64_t m = c.rows(), n = width();
    const DType type = fp8 ? c.type() : a.type();
    fp8 ? check_fp8_inputs() : check_inputs();
    MEGALITH_CHECK(is_matrix(c.whole()) && (c.type() == type || c.type() == DType::kF32));
    MEGALITH_CHECK(!bias || (has_form(bias, type, n) && c.type() == type));
    MEGALITH_CHECK(!residual || (has_form(residual, c.type(), {m, n}) && !accumulate));

    const auto follows = [](const auto& epilogue, ConstTensor input, ConstSubmatrix operand) {
      epilogue.check();
      return input.address() == operand.address() &&
             has_form(input, operand.type(), {operand.rows(), operand.columns()}) &&
             operand.stride() == operand.columns();
    };
    MEGALITH_CHECK(bool(activation) + bool(activation_backward) + bool(bias_gradient) <= 1);
    MEGALITH_CHECK(c.type() == type || !(activation || activation_backward));
    MEGALITH_CHECK(!activation || follows(*activation, activation->x, c));
    MEGALITH_CHECK(!activation_backward ||
                   follows(*activation_backward, activation_backward->dy, c));
    MEGALITH_CHECK(!bias_gradient || (transpose_a && follows(*bias_gradient, bias_gradient->x, a)));
  }
};

}  // namespace megalith::op
