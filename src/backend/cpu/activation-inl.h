// The MLP's activations, for a kernel of their own and for a product's epilogue.
#if defined(MEGALITH_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEGALITH_ACTIVATION_INL_H
#undef MEGALITH_ACTIVATION_INL_H
#else
#define MEGALITH_ACTIVATION_INL_H
#endif

#include "backend/cpu/matmul/amx_tasks.h"
#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {

// Each activation is x·gate(x), with a gate that rises from 0 to 1.
struct Gate {
  Vec value, slope;
};

HWY_INLINE Gate sigmoid(Vec x) {
  const Vec odds = power_of_two(hn::Min(x * splat(-kLog2E), splat(120)));
  const Vec value = splat(1) / (splat(1) + odds);
  return {value, value * odds * value};
}

template <ActivationKind kKind>
HWY_INLINE Gate gate(Vec x) {
  if constexpr (kKind == ActivationKind::kSwiglu) {
    return sigmoid(x);
  } else if constexpr (kKind != ActivationKind::kGeluErf) {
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

template <typename Values, ActivationKind kKind>
void activate_as(const op::Activation& op, Run rows, Run columns) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const Values x = Values(op.x, row) + columns.first, up = x + op.y.columns();
    const Values y = Values(op.y, row) + columns.first;
    for (const Part p : Parts{columns.count}) {
      const Vec in = x[p], out = in * gate<kKind>(in).value;
      y.set(p, is_gated(kKind) ? out * up[p] : out);
    }
  }
}

template <typename Values, ActivationKind kKind>
void activate_as(const op::ActivationBackward& op, Run rows, Run columns) {
  const int64_t width = op.dy.columns();
  const bool writes_y = bool(op.y);
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const Values x = Values(op.x, row) + columns.first, dx = Values(op.dx, row) + columns.first;
    const Values y = Values(op.y, row) + columns.first, dy = Values(op.dy, row) + columns.first;
    for (const Part p : Parts{columns.count}) {
      const Vec in = x[p];
      const Gate g = gate<kKind>(in);
      Vec d_out = dy[p], out = in * g.value;
      if constexpr (is_gated(kKind)) {
        const Vec up = (x + width)[p];
        (dx + width).set(p, d_out * out);
        d_out = d_out * up;
        out = out * up;
      }
      dx.set(p, d_out * hn::MulAdd(in, g.slope, g.value));
      if (writes_y) y.set(p, out);
    }
  }
}

// Some rows and columns of y, for op::Activation or op::ActivationBackward.
template <typename Values, typename Operation>
void activate(const Operation& op, Run rows, Run columns) {
  using enum ActivationKind;
  if (op.kind == kSwiglu) return activate_as<Values, kSwiglu>(op, rows, columns);
  if (op.kind == kGeglu) return activate_as<Values, kGeglu>(op, rows, columns);
  if (op.kind == kGeluErf) return activate_as<Values, kGeluErf>(op, rows, columns);
  activate_as<Values, kGeluTanh>(op, rows, columns);
}

}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
