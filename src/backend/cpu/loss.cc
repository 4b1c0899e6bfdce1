// Softmax, loss and gradient in one visit to each row of logits, while it is in cache.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/loss.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

void cross_entropy(const op::CrossEntropy& op, Team& team) {
  const int64_t vocab = op.vocab, columns = op.logits.columns(), stride = round_up(columns, 16);
  float* scratch = team.scratch(team.size() * stride);
  team.for_each(op.logits.rows(), [&](int64_t row, int thread) HWY_ATTR {
    const Row logits(op.logits, row);
    float* odds = scratch + thread * stride;

    Vec largest = splat(-kInfinity);
    for (const Part p : Parts{vocab})
      largest = hn::Max(largest, p.else_fill(logits[p], -kInfinity));
    const float shift = max_of(largest);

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

    const int32_t label = op.labels.data<int32_t>()[row];
    const float weight = op.weights.data<float>()[row];
    const float chosen = hn::GetLane(logits[{label, 1}]);
    op.losses.data<float>()[row] = weight * float(std::log(total) + shift - chosen);
    if (!op.loss_scale) return;

    odds[label] = float(odds[label] - total);
    std::fill(odds + vocab, odds + stride, 0.0F);
    const Vec scale = splat(float(weight * *op.loss_scale.data<float>() / total));
    for (const Part p : Parts{columns}) logits.set(p, load(odds + p.at) * scale);
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::CrossEntropy, cross_entropy)
}  // namespace megalith::cpu
#endif
