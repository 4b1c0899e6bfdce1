// Rotary positions and the MLP's activations.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/pointwise.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

void rotary(const op::Rotary& op, Team& team) {
  const int64_t pairs = op.table.columns() / 2;
  team.for_each_row(op.qkv.rows(), op.qkv.columns(), [&](int64_t row) HWY_ATTR {
    const Row angles(op.table, op.positions.data<int32_t>()[row]);
    for (const Part p : Parts{pairs}) {
      const Vec cos = angles[p], sin = (angles + pairs)[p] * splat(op.inverse ? -1 : 1);
      Row head(op.qkv, row);
      for (int64_t left = op.heads.query + op.heads.kv; left > 0; --left) {
        const Vec a = head[p], b = (head + pairs)[p];
        head.set(p, hn::NegMulAdd(b, sin, a * cos));
        (head + pairs).set(p, hn::MulAdd(a, sin, b * cos));
        head = head + op.heads.size;
      }
    }
  });
}

// Each activation is x·gate(x), with a gate that rises from 0 to 1.
struct Gate {
  Vec value, slope;
};

HWY_INLINE Gate sigmoid(Vec x) {
  const Vec odds = exponential(hn::Min(hn::Neg(x), splat(80)));
  const Vec value = splat(1) / (splat(1) + odds);
  return {value, value * odds * value};
}

template <ActivationKind kKind>
HWY_INLINE Gate gate(Vec x) {
  if constexpr (kKind == ActivationKind::kSwiglu) {
    return sigmoid(x);
  } else if constexpr (kKind == ActivationKind::kGeluTanh) {
    // (1 + tanh u) / 2 is sigmoid(2u), with u = sqrt(2/π)·(x + 0.044715·x³).
    constexpr float kLinear = 1.5957691216F, kCubic = kLinear * 0.044715F;
    const Gate s = sigmoid(x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)));
    return {s.value, s.slope * hn::MulAdd(x * x, splat(3 * kCubic), splat(kLinear))};
  } else {
    // The normal distribution's tail by Abramowitz and Stegun's 26.2.17, within 7.5e-8.
    const Vec density = exponential(x * x * splat(-0.5F)) * splat(0.3989422804F);
    const Vec t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1));
    Vec series = splat(1.330274429F);
#pragma GCC unroll 4
    for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
      series = hn::MulAdd(series, t, splat(term));
    }
    const Vec tail = density * series * t;
    return {hn::IfThenElse(x < splat(0), tail, splat(1) - tail), density};
  }
}

template <ActivationKind kKind>
void activate_row(Row x, int64_t width, Row y) {
  for (const Part p : Parts{width}) {
    const Vec in = x[p], out = in * gate<kKind>(in).value;
    y.set(p, kKind == ActivationKind::kSwiglu ? out * (x + width)[p] : out);
  }
}

template <ActivationKind kKind>
void activate_row_backward(Row x, Row dy, int64_t width, Row dx, const Row* y) {
  for (const Part p : Parts{width}) {
    const Vec in = x[p];
    const Gate g = gate<kKind>(in);
    Vec d_out = dy[p], out = in * g.value;
    if constexpr (kKind == ActivationKind::kSwiglu) {
      const Vec up = (x + width)[p];
      (dx + width).set(p, d_out * in * g.value);
      d_out = d_out * up;
      out = out * up;
    }
    if (y) y->set(p, out);
    dx.set(p, d_out * hn::MulAdd(in, g.slope, g.value));
  }
}

void activation(const op::Activation& op, Team& team) {
  using enum ActivationKind;
  const auto kernel = op.kind == kSwiglu    ? activate_row<kSwiglu>
                      : op.kind == kGeluErf ? activate_row<kGeluErf>
                                            : activate_row<kGeluTanh>;
  team.for_each_row(op.x.rows(), op.x.columns(), [&](int64_t row) HWY_ATTR {
    kernel(Row(op.x, row), op.y.columns(), Row(op.y, row));
  });
}

void activation_backward(const op::ActivationBackward& op, Team& team) {
  using enum ActivationKind;
  const auto kernel = op.kind == kSwiglu    ? activate_row_backward<kSwiglu>
                      : op.kind == kGeluErf ? activate_row_backward<kGeluErf>
                                            : activate_row_backward<kGeluTanh>;
  team.for_each_row(op.x.rows(), op.x.columns(), [&](int64_t row) HWY_ATTR {
    const Row y(op.y, row);
    kernel(Row(op.x, row), Row(op.dy, row), op.dy.columns(), Row(op.dx, row), op.y ? &y : nullptr);
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Rotary, rotary)
MEGALITH_DISPATCH(op::Activation, activation)
MEGALITH_DISPATCH(op::ActivationBackward, activation_backward)
}  // namespace megalith::cpu
#endif
