// Softmax, loss and gradient in one visit to each row of logits, while it is in cache.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/loss.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

template <typename Values>
float largest_of(Values logits, int64_t vocab) {
  Vec largest = splat(-kInfinity);
  for (const Part p : Parts{vocab}) largest = hn::Max(largest, p.else_fill(logits[p], -kInfinity));
  return max_of(largest);
}

// odds = e^(logits - shift). Returns their sum.
template <typename Values>
double exponentiate(Values logits, int64_t vocab, float shift, float* odds) {
  // Short runs are summed in fp32 and their totals in fp64, so a long tail is not rounded away.
  constexpr int64_t kRun = 64 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < vocab; first += kRun) {
    Vec sum = splat(0);
    for (const Part p : Parts{std::min(vocab, first + kRun), first}) {
      const Vec value = p.else_fill(exponential(logits[p] - splat(shift)), 0);
      store(value, odds + p.at);
      sum = sum + value;
    }
    total += sum_of(sum);
  }
  return total;
}

// A logit's probability is e^(logit - shift) / total.
struct Softmax {
  float shift = -kInfinity;
  double total = 0;
  float chosen = 0;  // The label's logit.
  float largest = -kInfinity;
};

// Leaves the row's exponentials in `odds`. A label of -1 belongs to another vocabulary shard.
template <typename Values>
Softmax softmax_of_row(Values logits, int64_t vocab, int32_t label, float* odds) {
  const float shift = largest_of(logits, vocab);
  return {shift, exponentiate(logits, vocab, shift, odds),
          label < 0 ? 0 : hn::GetLane(logits[{label, 1}]), shift};
}

Softmax softmax_of_parts(ConstTensor summaries, int64_t tokens, int64_t row) {
  const auto of = [&](int64_t i) { return summaries.data<float>() + i * op::kSummaryWidth; };
  Softmax all;
  for (int64_t i = row; i < summaries.rows(); i += tokens)
    all.shift = std::max(all.shift, of(i)[op::kLogSumExp]);
  for (int64_t i = row; i < summaries.rows(); i += tokens) {
    all.total += std::exp(double(of(i)[op::kLogSumExp]) - all.shift);
    all.chosen += of(i)[op::kLabelLogit];
    all.largest = std::max(all.largest, of(i)[op::kLargestLogit]);
  }
  return all;
}

template <typename Values>
void cross_entropy_on(const op::CrossEntropy& op, KernelContext& context) {
  const int64_t vocab = op.vocab, columns = op.logits.columns(), stride = round_up(columns, 16);
  float* scratch = context.scratch(context.size() * stride);
  context.for_each(op.logits.rows(), [&](int64_t row, int thread) HWY_ATTR {
    const Values logits(op.logits, row);
    float* odds = scratch + thread * stride;
    const int32_t label = local_id(op.labels.data<int32_t>()[row], op.first_id, vocab);
    const float weight = op.weights.data<float>()[row];
    const auto [shift, total, chosen, largest] =
        op.summaries ? softmax_of_parts(op.summaries, op.logits.rows(), row)
                     : softmax_of_row(logits, vocab, label, odds);
    op.losses.data<float>()[row] = weight * float(std::log(total) + shift - chosen);
    if (op.correct) op.correct.data<float>()[row] = chosen >= largest ? weight : 0;
    if (!op.loss_scale) return;

    if (op.summaries) exponentiate(logits, vocab, shift, odds);
    if (op.z_loss > 0) {
      const Vec gain = splat(float(1 + 2 * op.z_loss * (std::log(total) + shift)));
      for (const Part p : Parts{vocab}) store(load(odds + p.at) * gain, odds + p.at);
    }
    if (label >= 0) odds[label] = float(odds[label] - total);
    std::fill(odds + vocab, odds + stride, 0.0F);
    const Vec scale = splat(float(weight * *op.loss_scale.data<float>() / total));
    const float cap = op.soft_cap;
    for (const Part p : Parts{columns}) {
      const Vec gradient = load(odds + p.at) * scale;
      logits.set(p, cap > 0 ? gradient * soft_cap_slope(logits[p], cap) : gradient);
    }
  });
}
MEGALITH_CHOOSE_ROWS(op::CrossEntropy, cross_entropy, logits)

template <typename Values>
void soft_cap_on(const op::SoftCap& op, KernelContext& context) {
  context.for_each_piece(op.x.size(), [&](int64_t first, int64_t count) HWY_ATTR {
    const Values x = Values(op.x) + first;
    for (const Part p : Parts{count}) x.set(p, soft_capped(x[p], op.cap));
  });
}
MEGALITH_CHOOSE_ROWS(op::SoftCap, soft_cap, x)

void dpo(const op::Dpo& op, KernelContext&) {
  const float *losses = op.losses.data<float>(), *mask = op.mask.data<float>();
  for (int64_t pair = 0; pair < op.bounds.rows(); ++pair) {
    const int32_t* at = op.bounds.data<int32_t>() + 3 * pair;
    double sums[2] = {};
    for (int32_t t = at[0]; t < at[2]; ++t) sums[t >= at[1]] += losses[t];
    const float weight = op.finish_pair(pair, sums[0], sums[1], at[0] == at[2]);
    for (int32_t t = at[0]; t < at[2]; ++t)
      op.weights.data<float>()[t] = mask[t] * (t < at[1] ? weight : -weight);
  }
}

void logit_summary(const op::LogitSummary& op, KernelContext& context) {
  const int64_t stride = round_up(op.logits.columns(), 16);
  float* scratch = context.scratch(context.size() * stride);
  context.for_each(op.logits.rows(), [&](int64_t row, int thread) HWY_ATTR {
    const int32_t label = local_id(op.labels.data<int32_t>()[row], op.first_id, op.vocab);
    const Softmax part =
        softmax_of_row(Row(op.logits, row), op.vocab, label, scratch + thread * stride);
    float* out = op.out.data<float>() + row * op::kSummaryWidth;
    out[op::kLogSumExp] = float(std::log(part.total) + part.shift);
    out[op::kLabelLogit] = part.chosen;
    out[op::kLargestLogit] = part.largest;
  });
}

// Fills `top` with the ids of the largest logits, or returns false if a logit is not finite.
bool find_top(std::span<const float> logits, std::span<int32_t> top) {
  float least = -kInfinity;
  for (size_t id = 0; id < logits.size(); ++id) {
    if (!std::isfinite(logits[id])) return false;
    if (logits[id] <= least) continue;
    size_t at = std::min(id, top.size() - 1);
    for (; at > 0 && logits[top[at - 1]] < logits[id]; --at) top[at] = top[at - 1];
    top[at] = int32_t(id);
    if (id + 1 >= top.size()) least = logits[top.back()];
  }
  return true;
}

void log_probabilities(const op::LogProbabilities& op, KernelContext& context) {
  const int64_t stride = round_up(op.logits.columns(), 16), k = op.top_ids.columns();
  float* scratch = context.scratch(context.size() * stride);
  context.for_each(op.logits.rows(), [&](int64_t row, int thread) HWY_ATTR {
    const std::span logits(op.logits.slice(row, 1).data<float>(), op.vocab);
    const std::span top(op.top_ids.slice(row, 1).data<int32_t>(), k);
    const std::span values(op.values.slice(row, 1).data<float>(), 1 + k);
    const int32_t id = op.ids.data<int32_t>()[row];
    if (id < 0 || !find_top(logits, top)) {
      std::ranges::fill(top, 0);
      std::ranges::fill(values, NAN);
      return;
    }
    const Softmax all =
        softmax_of_row(Row(op.logits, row), op.vocab, id, scratch + thread * stride);
    const double log_sum = std::log(all.total) + all.shift;
    for (int64_t i = 0; i <= k; ++i) values[i] = float(logits[i == 0 ? id : top[i - 1]] - log_sum);
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::SoftCap, soft_cap)
MEGALITH_DISPATCH(op::CrossEntropy, cross_entropy)
MEGALITH_DISPATCH(op::Dpo, dpo)
MEGALITH_DISPATCH(op::LogitSummary, logit_summary)
MEGALITH_DISPATCH(op::LogProbabilities, log_probabilities)
}  // namespace megalith::cpu
#endif
