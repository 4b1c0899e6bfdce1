// The operations of a mixture of experts that need no vectors of their own.
#include "backend/routing.h"

#include <numeric>

#include "backend/cpu/kernels.h"

namespace megalith::cpu {
namespace {

constexpr int64_t kWorkOfALogit = 32;  // In elements of a pointwise operation.

}  // namespace

void execute(const op::Route& op, KernelContext& context) {
  context.for_each_row(op.logits.rows(), kWorkOfALogit * op.logits.columns(),
                       [&](int64_t token) { routing::route(op, token); });
}

void execute(const op::RouteBackward& op, KernelContext& context) {
  context.for_each_row(op.d_logits.rows(), kWorkOfALogit * op.d_logits.columns(),
                       [&](int64_t token) { routing::route_backward(op, token); });
}

void execute(const op::CountChoices& op, KernelContext&) {
  const int64_t k = op.chosen.columns(), choices = op.group_size() * k;
  std::vector<double> counts(op.counts.size());
  for (int64_t i = 0; i < op.chosen.size(); ++i) {
    counts[i / choices * op.counts.columns() + op.chosen.data<int32_t>()[i]] +=
        op.token_weights.data<float>()[i / k];
  }
  std::ranges::copy(counts, op.counts.data<float>());
}

// A counting sort. Each offset but the first begins as the one before it will end.
void execute(const op::SortByExpert& op, KernelContext&) {
  const std::span chosen(op.chosen.data<int32_t>(), op.chosen.size());
  const std::span offsets(op.offsets.data<int32_t>(), op.offsets.size());
  std::ranges::fill(offsets, 0);
  for (const int32_t expert : chosen) ++offsets[expert + 1];
  std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), 0);
  for (int64_t i = 0; i < op.chosen.size(); ++i) {
    const int32_t row = op.rows.data<int32_t>()[i] = offsets[chosen[i] + 1]++;
    op.tokens.data<int32_t>()[row] = int32_t(i / op.chosen.columns());
  }
}

void execute(const op::GroupedMatMul& op, KernelContext& context) {
  const int32_t* offsets = op.offsets.data<int32_t>();
  for (int64_t expert = 0; expert < op.experts(); ++expert) {
    if (const int64_t count = offsets[expert + 1] - offsets[expert]; count > 0)
      execute(op.of(expert, offsets[expert], count), context);
  }
}

}  // namespace megalith::cpu
