// Norms, and the sums over tokens that give a gain or a bias its gradient.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/norm.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/random-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

// Calls add(row, partial) for every row, where `partial` is `width` floats that a fixed band of
// rows shares. Returns the bands' totals, added in order.
template <typename Add>
Row sum_over_rows(KernelContext& context, int64_t rows, int64_t width, const Add& add) {
  constexpr int64_t kMaxBands = 128;
  const int64_t band = std::max<int64_t>(32, ceil_div(rows, kMaxBands));
  const int64_t bands = ceil_div(rows, band), stride = round_up(width, 16);
  float* partials = context.scratch(bands * stride);
  context.for_each(bands, [&](int64_t index, int) HWY_ATTR {
    float* partial = partials + index * stride;
    std::fill_n(partial, width, 0.0F);
    for (int64_t row = index * band; row < std::min(rows, (index + 1) * band); ++row) {
      add(row, partial);
    }
  });
  for (int64_t i = 1; i < bands; ++i) add_row(Row(partials + i * stride), width, Row(partials));
  return Row(partials);
}

template <typename Values>
void column_sum_on(const op::ColumnSum& op, KernelContext& context) {
  const int64_t width = op.x.columns();
  const Row sums = sum_over_rows(context, op.x.rows(), width,
                                 [&](int64_t row, float* partial)
                                     HWY_ATTR { add_row(Values(op.x, row), width, Row(partial)); });
  add_row(sums, width, Row(op.sums));
}
MEGALITH_CHOOSE_ROWS(op::ColumnSum, column_sum, x)

struct Stats {
  float mean, rstd;
};

// Two passes, since the mean of squares less the squared mean cancels badly. The second also finds
// the first one's rounding error.
template <typename Values>
Stats measure(NormKind kind, Values x, int64_t width, float epsilon) {
  const bool centres = kind == NormKind::kLayer;
  Vec sum = splat(0), error = splat(0), squares = splat(0);
  for (const Part p : Parts{centres ? width : 0}) sum = sum + x[p];
  const float mean = sum_of(sum) / float(width);
  for (const Part p : Parts{width}) {
    const Vec centred = p.else_fill(x[p] - splat(mean), 0);
    error = error + centred;
    squares = hn::MulAdd(centred, centred, squares);
  }
  return {centres ? mean + sum_of(error) / float(width) : 0,
          1 / std::sqrt(sum_of(squares) / float(width) + epsilon)};
}

HWY_INLINE Vec normalised(Vec x, Stats stats) {
  return (x - splat(stats.mean)) * splat(stats.rstd);
}

// The values of an op::Gain.
template <typename Values>
struct GainRow {
  explicit GainRow(const op::Gain& gain)
      : weight(gain.weight), has_weight(bool(gain.weight)), offset(gain.offset) {}
  HWY_INLINE Vec operator[](Part p) const {
    return has_weight ? weight[p] + splat(offset) : splat(offset);
  }

  Values weight;
  bool has_weight;
  float offset;
};

// With g = dy·gain and n the normalised x:  dx = (g - mean(g) - n·mean(g·n)) / deviation.
// RMSNorm has no mean(g) term. Adds dy·n to d_gain, and `residual` to dx, if they are there.
template <typename Values>
struct RowGradient {
  NormKind kind;
  Stats stats;
  Values x;
  GainRow<Values> gain;
  Values dy, dx;
  float* d_gain;
  const Values* residual;
  std::optional<float> projection;  // mean(g·n), if the row is only a part of what was normalised.
};

template <typename Values>
HWY_INLINE void row_backward(const RowGradient<Values> r, int64_t width) {
  Vec sum = splat(0), along = splat(0);
  for (const Part p : Parts{width}) {
    const Vec n = normalised(r.x[p], r.stats), dy = r.dy[p], g = dy * r.gain[p];
    sum = sum + g;
    along = hn::MulAdd(g, n, along);
    if (r.d_gain) Row(r.d_gain).add(p, dy * n);
  }
  const Vec mean = splat(r.kind == NormKind::kLayer ? sum_of(sum) / float(width) : 0);
  const Vec projection = splat(r.projection.value_or(sum_of(along) / float(width)));
  for (const Part p : Parts{width}) {
    const Vec g = r.dy[p] * r.gain[p] - mean;
    const Vec dx = hn::NegMulAdd(normalised(r.x[p], r.stats), projection, g) * splat(r.stats.rstd);
    r.dx.set(p, r.residual ? (*r.residual)[p] + dx : dx);
  }
}

template <typename Values>
void norm_on(const op::Norm& op, KernelContext& context) {
  const int64_t width = op.x.columns();
  const op::DropoutAdd add{op.branch, op.dropout, op.x, op.sum};
  context.for_each_row(op.x.rows(), width, [&](int64_t row) HWY_ATTR {
    if (op.branch) dropout_add_row<Values>(add, row);
    const Values x(op.branch ? ConstTensor(op.sum) : op.x, row), y(op.y, row);
    const GainRow<Values> gain({op.gain, op.gain_offset});
    const Values bias(op.bias);
    const bool biased = bool(op.bias);
    const Stats stats = op.stats.data<Stats>()[row] = measure(op.kind, x, width, op.epsilon);
    for (const Part p : Parts{width}) {
      y.set(p, hn::MulAdd(normalised(x[p], stats), gain[p], biased ? bias[p] : splat(0)));
    }
  });
}
MEGALITH_CHOOSE_ROWS(op::Norm, norm, x)

template <typename Values>
void norm_backward_on(const op::NormBackward& op, KernelContext& context) {
  const int64_t width = op.x.columns();
  const auto backward = [&](int64_t row, float* partial) HWY_ATTR {
    const Values dy(op.dy, row), residual(op.d_residual, row);
    if (op.d_bias) add_row(dy, width, Row(partial + width));
    row_backward<Values>({op.kind, op.stats.data<Stats>()[row], Values(op.x, row),
                          GainRow<Values>({op.gain, op.gain_offset}), dy, Values(op.dx, row),
                          partial, op.d_residual ? &residual : nullptr},
                         width);
  };
  if (!op.d_gain) {
    return context.for_each_row(op.x.rows(), width,
                                [&](int64_t row) HWY_ATTR { backward(row, nullptr); });
  }
  const Row sums = sum_over_rows(context, op.x.rows(), 2 * width, backward);
  add_row(sums, width, Row(op.d_gain));
  if (op.d_bias) add_row(sums + width, width, Row(op.d_bias));
}
MEGALITH_CHOOSE_ROWS(op::NormBackward, norm_backward, x)

void head_dot(const op::HeadDot& op, KernelContext& context) {
  context.for_each_row(op.a.total(), op.a.size, [&](int64_t index) HWY_ATTR {
    const Row a = Row(op.a.matrix) + op.a.offset(index), b = Row(op.b.matrix) + op.b.offset(index);
    const GainRow<Row> gain(op.gain);
    Vec sum = splat(0);
    for (const Part p : Parts{op.a.size}) sum = hn::MulAdd(a[p] * gain[p], b[p], sum);
    op.sums.data<float>()[index] = sum_of(sum);
  });
}

template <typename Values>
Stats measure(const op::HeadNorm& op, Values x, int64_t index) {
  if (!op.squares) return measure(NormKind::kRms, x, op.x.size, op.epsilon);
  return {
      0, 1 / std::sqrt(op.squares.data<float>()[index] / float(op.parts * op.x.size) + op.epsilon)};
}

template <typename Values>
void head_norm_on(const op::HeadNorm& op, KernelContext& context) {
  const int64_t heads = op.x.count, size = op.x.size;
  context.for_each_row(op.x.tokens(), heads * size, [&](int64_t token) HWY_ATTR {
    const GainRow<Values> gain(op.gain);
    for (int64_t head = 0; head < heads; ++head) {
      const Values x = head_of<Values>(op.x, token, head), y = head_of<Values>(op.y, token, head);
      const Stats stats = measure(op, x, token * heads + head);
      for (const Part p : Parts{size}) y.set(p, normalised(x[p], stats) * gain[p]);
    }
  });
}
MEGALITH_CHOOSE_ROWS(op::HeadNorm, head_norm, x.matrix)

template <typename Values>
void head_norm_backward_on(const op::HeadNormBackward& back, KernelContext& context) {
  const op::HeadNorm& op = back.forward;
  const int64_t heads = op.x.count, size = op.x.size;
  const auto backward = [&](int64_t token, float* partial) HWY_ATTR {
    for (int64_t head = 0; head < heads; ++head) {
      const Values x = head_of<Values>(op.x, token, head),
                   dx = head_of<Values>(back.dx, token, head);
      const int64_t index = token * heads + head;
      RowGradient<Values> row{NormKind::kRms,
                              measure(op, x, index),
                              x,
                              GainRow<Values>(op.gain),
                              head_of<Values>(back.dy(), token, head),
                              dx,
                              partial,
                              back.accumulate ? &dx : nullptr};
      if (op.squares)
        row.projection = back.dots.data<float>()[index] * row.stats.rstd / float(op.parts * size);
      row_backward(row, size);
    }
  };
  if (back.d_gain)
    return add_row(sum_over_rows(context, op.x.tokens(), size, backward), size, Row(back.d_gain));
  context.for_each_row(op.x.tokens(), heads * size,
                       [&](int64_t token) HWY_ATTR { backward(token, nullptr); });
}
MEGALITH_CHOOSE_ROWS(op::HeadNormBackward, head_norm_backward, dx.matrix)

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::ColumnSum, column_sum)
MEGALITH_DISPATCH(op::Norm, norm)
MEGALITH_DISPATCH(op::NormBackward, norm_backward)
MEGALITH_DISPATCH(op::HeadDot, head_dot)
MEGALITH_DISPATCH(op::HeadNorm, head_norm)
MEGALITH_DISPATCH(op::HeadNormBackward, head_norm_backward)
}  // namespace megalith::cpu
#endif
