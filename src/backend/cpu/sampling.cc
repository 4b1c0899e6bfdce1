// Sampling, with one thread for each row. It works in fp64, and finds the top-k and top-p
// thresholds without sorting.
#include <numeric>

#include "backend/cpu/kernels.h"

namespace megalith::cpu {
namespace {

// Returns the largest value v for which the values of at least v weigh `target` or more. Reorders
// `values`.
template <typename Weigh>
double threshold_for(std::span<double> values, double target, const Weigh& weigh) {
  while (values.size() > 1) {
    const std::span<double> upper = values.first(values.size() / 2);
    std::ranges::nth_element(values, upper.end(), std::greater());
    if (const double weight = weigh(upper); weight >= target) {
      values = upper;
    } else {
      target -= weight;
      values = values.subspan(upper.size());
    }
  }
  return values[0];
}

double sum(std::span<const double> values) { return std::reduce(values.begin(), values.end()); }

// Top-p: keeps the likeliest tokens until they hold the fraction `top_p` of the probability.
void keep_nucleus(std::span<double> odds, double top_p, std::span<double> spare) {
  const double total = sum(odds), target = std::max(top_p * total, 1.0);
  // The tokens below this bound cannot add up to 1 - top_p, so the threshold lies above it.
  const double least = std::min((1 - top_p) * total / double(odds.size()), 1.0);
  const auto end = std::ranges::copy_if(odds, spare.begin(), [&](double x) { return x >= least; });
  const double threshold = threshold_for({spare.begin(), end.out}, target, sum);

  double kept = 0;
  for (const double x : odds) kept += x > threshold ? x : 0;
  for (double& x : odds) {
    if (x < threshold || (x == threshold && kept >= target)) x = 0;
    if (x == threshold) kept += threshold;
  }
}

void find_odds(std::span<const float> scores, const Sampling& sampling, std::span<double> odds,
               std::span<double> spare) {
  const float best = std::ranges::max(scores);
  if (sampling.temperature == 0) {
    std::ranges::fill(odds, 0);
    odds[std::ranges::find(scores, best) - scores.begin()] = 1;
    return;
  }
  double least = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(scores)) {
    std::ranges::copy(scores, spare.begin());
    least =
        threshold_for(spare, double(sampling.top_k), [](auto some) { return double(some.size()); });
  }
  std::ranges::transform(scores, odds.begin(), [&](float score) {
    return score < least ? 0 : std::exp((score - best) / sampling.temperature);
  });
  if (sampling.top_p < 1) keep_nucleus(odds, sampling.top_p, spare);
}

// buffer: [2 · vocab]
int32_t sample_row(const op::Sample& op, int64_t row, std::span<double> buffer) {
  const size_t vocab = op.odds.columns();
  const float* logits = op.logits.slice(row, 1).data<float>();
  const uint32_t* seen = op.seen.slice(row, 1).data<uint32_t>();
  const float* bias = op.bias.slice(row, 1).data<float>();
  const std::span<float> scores(op.odds.slice(row, 1).data<float>(), vocab);
  for (size_t id = 0; id < vocab; ++id) {
    const bool repeats = seen && (seen[id / 32] >> id % 32 & 1);
    scores[id] = repeats ? op.sampling.penalised(logits[id]) : logits[id];
    if (bias) scores[id] += bias[id];
    if (!std::isfinite(scores[id])) return op::Sample::kNotFinite;
  }

  const std::span<double> odds = buffer.first(vocab);
  find_odds(scores, op.sampling, odds, buffer.last(vocab));
  std::ranges::transform(odds, scores.begin(), [](double x) { return float(x); });
  std::partial_sum(odds.begin(), odds.end(), odds.begin());
  const double target = op.uniforms.data<float>()[row] * odds.back();
  return int32_t(std::ranges::upper_bound(odds, target) - odds.begin());
}

}  // namespace

void execute(const op::Sample& op, KernelContext& context) {
  const int64_t each = 2 * op.odds.columns();
  auto* buffer = reinterpret_cast<double*>(context.scratch(context.size() * each * 2));
  context.for_each(op.logits.rows(), [&](int64_t row, int thread) {
    op.ids.data<int32_t>()[row] = sample_row(op, row, {buffer + thread * each, size_t(each)});
  });
}

}  // namespace megalith::cpu
