// Moving rows to and from the experts, and their activation.
#include "backend/cpu/kernels.h"
#include "backend/routing.h"

#define HWY_TARGET_INCLUDE "backend/cpu/experts.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

// task(row, what it holds) for each row in use.
template <typename Task>
void for_each_sorted(const op::SortByExpert& order, int64_t width, KernelContext& context,
                     const Task& task) {
  context.for_each_row(order.offsets.data<int32_t>()[order.experts()], width,
                       [&](int64_t row) HWY_ATTR { task(row, routing::SortedRow(order, row)); });
}

template <typename Values>
void scale_rows_on(const op::ScaleRows& op, KernelContext& context) {
  context.for_each_row(op.x.rows(), op.x.columns(), [&](int64_t t) HWY_ATTR {
    const Values x(op.x, t), out(op.out, t);
    const Vec weight = splat(op.weights.data<float>()[t]);
    for (const Part p : Parts{op.x.columns()}) out.set(p, weight * x[p]);
  });
}
MEGALITH_CHOOSE_ROWS(op::ScaleRows, scale_rows, out)

void spread_rows(const op::SpreadRows& op, KernelContext& context) {
  const int64_t width = op.x.columns(), bytes = width * size_of(op.x.type());
  for_each_sorted(op.order, width, context, [&](int64_t row, routing::SortedRow held) HWY_ATTR {
    void* out = Row(op.out, row).data();
    held.choice < 0
        ? std::memset(out, 0, bytes)
        : std::memcpy(out, Row(op.x, held.choice / op.order.chosen.columns()).data(), bytes);
  });
}

template <typename Values>
void sum_rows_on(const op::SumRows& op, KernelContext& context) {
  const int64_t k = op.rows.columns();
  context.for_each_row(op.out.rows(), k * op.out.columns(), [&](int64_t t) HWY_ATTR {
    const int32_t* rows = op.rows.data<int32_t>() + t * k;
    const Values out(op.out, t);
    for (const Part p : Parts{op.out.columns()}) {
      Vec sum = op.accumulate ? out[p] : splat(0);
      for (int64_t j = 0; j < k; ++j) {
        if (rows[j] >= 0) sum = sum + Values(op.x, rows[j])[p];
      }
      out.set(p, sum);
    }
  });
}
MEGALITH_CHOOSE_ROWS(op::SumRows, sum_rows, out)

// An activation is the product of its branches, of which an ungated one has only the first.
struct Branches {
  Gate first, second;  // Their values and their derivatives.
};

template <typename Values>
HWY_INLINE Branches branches_of(const op::ExpertActivation& op, Values x, Part p) {
  const Vec zero = splat(0), one = splat(1);
  const Vec in = x[p], up = is_gated(op.kind) ? (x + op.y.columns())[p] : one;
  if (op.clamp) {
    // The comparisons let a NaN through, as the other activations do.
    const Vec limit = splat(op.clamp.limit), alpha = splat(op.clamp.alpha);
    const auto is_high = in > limit, is_wide = hn::Abs(up) > limit;
    const Vec low = hn::IfThenElse(is_high, limit, in);
    const Gate g = sigmoid(alpha * low);
    return {
        {low * g.value, hn::IfThenElse(is_high, zero, hn::MulAdd(alpha * low, g.slope, g.value))},
        {hn::IfThenElse(is_wide, hn::CopySign(limit, up), up) + one,
         hn::IfThenElse(is_wide, zero, one)}};
  }
  using enum ActivationKind;
  const Gate g = op.kind == kSwiglu    ? gate<kSwiglu>(in)
                 : op.kind == kGeluErf ? gate<kGeluErf>(in)
                                       : gate<kGeluTanh>(in);
  return {{in * g.value, hn::MulAdd(in, g.slope, g.value)}, {up, one}};
}

template <typename Values>
void expert_activation_on(const op::ExpertActivation& op, KernelContext& context) {
  for_each_sorted(op.order, op.x.columns(), context,
                  [&](int64_t row, routing::SortedRow held) HWY_ATTR {
                    const Values x(op.x, row), y(op.y, row);
                    const Vec weight = splat(held.weight_in(op.weights));
                    for (const Part p : Parts{op.y.columns()}) {
                      const Branches b = branches_of(op, x, p);
                      y.set(p, weight * b.first.value * b.second.value);
                    }
                  });
}
MEGALITH_CHOOSE_ROWS(op::ExpertActivation, expert_activation, x)

template <typename Values>
void expert_activation_backward_on(const op::ExpertActivationBackward& op, KernelContext& context) {
  const op::ExpertActivation& forward = op.forward;
  const int64_t width = op.dy.columns();
  for_each_sorted(
      forward.order, op.dx.columns(), context, [&](int64_t row, routing::SortedRow held) HWY_ATTR {
        const Values x(forward.x, row), y(forward.y, row), dy(op.dy, row), dx(op.dx, row);
        const Vec weight = splat(held.weight_in(forward.weights));
        Vec sum = splat(0);
        for (const Part p : Parts{width}) {
          const Branches b = branches_of(forward, x, p);
          const Vec value = b.first.value * b.second.value, d_value = weight * dy[p];
          sum = sum + p.else_fill(value * dy[p], 0);
          dx.set(p, d_value * b.first.slope * b.second.value);
          if (is_gated(forward.kind)) (dx + width).set(p, d_value * b.first.value * b.second.slope);
          y.set(p, weight * value);
        }
        if (held.choice >= 0) op.d_weights.data<float>()[held.choice] += sum_of(sum);
      });
}
MEGALITH_CHOOSE_ROWS(op::ExpertActivationBackward, expert_activation_backward, dx)

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::ScaleRows, scale_rows)
MEGALITH_DISPATCH(op::SpreadRows, spread_rows)
MEGALITH_DISPATCH(op::SumRows, sum_rows)
MEGALITH_DISPATCH(op::ExpertActivation, expert_activation)
MEGALITH_DISPATCH(op::ExpertActivationBackward, expert_activation_backward)
}  // namespace megalith::cpu
#endif
