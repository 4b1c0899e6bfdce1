// The operations of a mixture of experts that need no vectors of their own.
#include "backend/routing.h"

#include <utility>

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
  const int64_t k = op.chosen.columns();
  std::fill_n(op.counts.data<float>(), op.counts.size(), 0.0F);
  for (int64_t t = 0; t < op.chosen.rows(); ++t) {
    if (op.token_weights.data<float>()[t] == 0) continue;
    for (const int32_t expert : std::span(op.chosen.data<int32_t>() + t * k, k))
      ++routing::row_of<float>(op.counts, op.runs.of(t))[expert];
  }
}

// A counting sort.
void execute(const op::SortByExpert& op, KernelContext&) {
  const auto own_expert = [&](int64_t choice) {
    return local_id(op.chosen.data<int32_t>()[choice], op.first_expert(), op.experts());
  };
  std::vector<int32_t> next(op.experts());
  for (int64_t i = 0; i < op.chosen.size(); ++i) {
    if (own_expert(i) >= 0) ++next[own_expert(i)];
  }
  int32_t* offsets = op.offsets.data<int32_t>();
  offsets[0] = 0;
  for (int64_t e = 0; e < op.experts(); ++e)
    offsets[e + 1] =
        offsets[e] + int32_t(round_up(std::exchange(next[e], offsets[e]), op.multiple));
  if (op.uses_every_row()) offsets[op.experts()] = int32_t(op.choices.size());

  std::fill_n(op.choices.data<int32_t>(), op.choices.size(), -1);
  for (int64_t i = 0; i < op.chosen.size(); ++i) {
    const int32_t row = op.rows.data<int32_t>()[i] = own_expert(i) < 0 ? -1 : next[own_expert(i)]++;
    if (row >= 0) op.choices.data<int32_t>()[row] = int32_t(i);
  }
}

void execute(const op::GroupedMatMul& op, KernelContext& context) {
  const int32_t* offsets = op.order.offsets.data<int32_t>();
  for (int64_t expert = 0; expert < op.order.experts(); ++expert) {
    if (const int64_t count = offsets[expert + 1] - offsets[expert]; count > 0)
      op.run_expert(expert, offsets[expert], count,
                    [&](const auto& step) { execute(step, context); });
  }
}

}  // namespace megalith::cpu
