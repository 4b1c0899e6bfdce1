// Rotary positions, activations and gates.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/pointwise.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

template <typename Values>
void rotary_on(const op::Rotary& op, KernelContext& context) {
  const int64_t pairs = op.table.columns() / 2;
  context.for_each_row(op.qkv.rows(), op.qkv.columns(), [&](int64_t row) HWY_ATTR {
    const auto turn = [&](ConstTensor table, int64_t first, int64_t count) HWY_ATTR {
      const Row angles(table, op.positions.data<int32_t>()[row]);
      for (const Part p : Parts{pairs}) {
        const Vec cos = angles[p], sin = (angles + pairs)[p] * splat(op.inverse ? -1 : 1);
        Values head = Values(op.qkv, row) + first * op.heads.size;
        for (int64_t left = count; left > 0; --left) {
          const Vec a = head[p], b = (head + pairs)[p];
          head.set(p, hn::NegMulAdd(b, sin, a * cos));
          (head + pairs).set(p, hn::MulAdd(a, sin, b * cos));
          head = head + op.heads.size;
        }
      }
    };
    turn(op.query_table ? op.query_table : op.table, 0, op.heads.query);
    turn(op.table, op.heads.query, op.heads.kv);
  });
}
MEGALITH_CHOOSE_ROWS(op::Rotary, rotary, qkv)

template <typename Values>
void activation_on(const op::Activation& op, KernelContext& context) {
  context.for_each_row(op.x.rows(), op.x.columns(), [&](int64_t row) HWY_ATTR {
    activate<Values>(op, {row, 1}, {0, op.y.columns()});
  });
}
MEGALITH_CHOOSE_ROWS(op::Activation, activation, x)

template <typename Values>
void activation_backward_on(const op::ActivationBackward& op, KernelContext& context) {
  context.for_each_row(op.x.rows(), op.x.columns(), [&](int64_t row) HWY_ATTR {
    activate<Values>(op, {row, 1}, {0, op.dy.columns()});
  });
}
MEGALITH_CHOOSE_ROWS(op::ActivationBackward, activation_backward, x)

// task(token, head) for each head of x.
template <typename Task>
void for_each_head(const ConstHeadColumns& x, KernelContext& context, const Task& task) {
  context.for_each_row(x.tokens(), x.count * x.size, [&](int64_t token) HWY_ATTR {
    for (int64_t head = 0; head < x.count; ++head) task(token, head);
  });
}

template <typename Values>
void scale_on(const op::Scale& op, KernelContext& context) {
  const float stored = op.stored_factor ? hn::GetLane(Row(op.stored_factor)[{0, 1}]) : 1;
  for_each_head(op.x, context, [&](int64_t token, int64_t head) HWY_ATTR {
    const Values x = head_of<Values>(op.x, token, head), out = head_of<Values>(op.out, token, head);
    const Vec factor = splat(op.factor * stored);
    for (const Part p : Parts{op.x.size})
      out.set(p, op.accumulate ? hn::MulAdd(x[p], factor, out[p]) : x[p] * factor);
  });
}
MEGALITH_CHOOSE_ROWS(op::Scale, scale, x.matrix)

// The function that a gate goes through, and its derivative.
HWY_INLINE Gate opened(GateKind kind, Vec x) {
  if (kind == GateKind::kSigmoid) return sigmoid(x);
  const Gate g = kind == GateKind::kSilu ? sigmoid(x) : gate<ActivationKind::kGeluTanh>(x);
  return {x * g.value, hn::MulAdd(x, g.slope, g.value)};
}

template <typename Values>
void apply_gate_on(const op::Gate& op, KernelContext& context) {
  for_each_head(op.x, context, [&](int64_t token, int64_t head) HWY_ATTR {
    const auto of = [&](const ConstHeadColumns& view)
                        HWY_ATTR { return head_of<Values>(view, token, head); };
    const Values logits = of(op.gate), x = of(op.x), y = of(op.y);
    for (const Part p : Parts{op.x.size}) y.set(p, opened(op.kind, logits[p]).value * x[p]);
  });
}
MEGALITH_CHOOSE_ROWS(op::Gate, apply_gate, x.matrix)

template <typename Values>
void gate_backward_on(const op::GateBackward& op, KernelContext& context) {
  for_each_head(op.x, context, [&](int64_t token, int64_t head) HWY_ATTR {
    const auto of = [&](const ConstHeadColumns& view)
                        HWY_ATTR { return head_of<Values>(view, token, head); };
    const Values logits = of(op.gate), x = of(op.x), dy = of(op.dy), d_logits = of(op.d_gate),
                 dx = of(op.dx);
    for (const Part p : Parts{op.x.size}) {
      const Gate g = opened(op.kind, logits[p]);
      const Vec d = dy[p];
      d_logits.set(p, d * x[p] * g.slope);
      dx.set(p, d * g.value);
    }
  });
}
MEGALITH_CHOOSE_ROWS(op::GateBackward, gate_backward, x.matrix)

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Rotary, rotary)
MEGALITH_DISPATCH(op::Scale, scale)
MEGALITH_DISPATCH(op::Gate, apply_gate)
MEGALITH_DISPATCH(op::GateBackward, gate_backward)
MEGALITH_DISPATCH(op::Activation, activation)
MEGALITH_DISPATCH(op::ActivationBackward, activation_backward)
}  // namespace megalith::cpu
#endif
