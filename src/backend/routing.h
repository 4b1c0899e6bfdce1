// One token's routing and its gradient. There is so little of it that both back ends run this code,
// with a thread for each token.
#pragma once

#include <cmath>

#include "backend/ops/experts.h"

namespace megalith::routing {

template <typename T>
MEGALITH_HOST_DEVICE T* row_of(ConstTensor tensor, int64_t row) {
  return reinterpret_cast<T*>(tensor.address()) + row * tensor.columns();
}

// A token's scores, before anything divides them.
struct Scores {
  MEGALITH_HOST_DEVICE Scores(const op::Route& op, int64_t token)
      : logits(row_of<const float>(op.logits, token)),
        chosen(row_of<const int32_t>(op.chosen, token)),
        is_sigmoid(op.scoring.is_sigmoid),
        largest(logits[chosen[0]]) {
    for (int64_t e = 0; e < op.logits.columns(); ++e) total += at(e);
    for (int64_t j = 0; j < op.chosen.columns(); ++j) of_chosen += at(chosen[j]);
    divisor = op.scoring.normalises ? of_chosen : is_sigmoid ? 1 : total;
  }

  MEGALITH_HOST_DEVICE float at(int64_t e) const {
    return is_sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - largest);
  }
  MEGALITH_HOST_DEVICE float slope(int64_t e) const {  // Of the score's logarithm.
    return is_sigmoid ? 1 / (1 + expf(logits[e])) : 1;
  }

  const float* logits;
  const int32_t* chosen;
  bool is_sigmoid;
  float largest;
  float total = 1e-20F, of_chosen = 1e-20F;  // As in Megatron, since sigmoids may all be 0.
  float divisor;
};

MEGALITH_HOST_DEVICE inline void route(const op::Route& op, int64_t token) {
  const float* logits = row_of<const float>(op.logits, token);
  int32_t* chosen = row_of<int32_t>(op.chosen, token);
  float last = INFINITY;
  for (int32_t j = 0, last_id = -1; j < op.chosen.columns(); ++j) {
    float best = 0;
    int32_t best_id = -1;
    for (int32_t e = 0; e < op.logits.columns(); ++e) {
      const float logit = fmaxf(logits[e], -INFINITY);  // So that a NaN still gives k experts.
      const bool is_left = logit < last || (logit == last && e > last_id);
      if (is_left && (best_id < 0 || logit > best)) best = logit, best_id = e;
    }
    last = best;
    chosen[j] = last_id = best_id;
  }
  const Scores scores(op, token);
  for (int64_t j = 0; j < op.chosen.columns(); ++j)
    row_of<float>(op.weights, token)[j] = scores.at(chosen[j]) / scores.divisor;
}

MEGALITH_HOST_DEVICE inline void add_losses(const op::RouteBackward& op, int64_t token,
                                            const Scores& scores, float* d_logits) {
  const int64_t experts = op.counts.columns();
  const float* counts =
      row_of<const float>(op.counts, token / (op.d_logits.rows() / op.counts.rows()));
  const float weight = *row_of<const float>(op.token_weights, token);
  float counted = 0, expected = 0, exponentials = 0;
  for (int64_t e = 0; e < experts; ++e) {
    counted += counts[e];
    expected += counts[e] * (scores.at(e) / scores.total);
    exponentials += expf(scores.logits[e] - scores.largest);
  }
  const float to_load = counted > 0 ? float(experts) / counted : 0;
  *row_of<float>(op.balance_losses, token) = weight * (to_load * expected);

  const float scale = weight * *row_of<const float>(op.loss_scale, 0);
  const float d_log_sum = 2 * op.z * (scores.largest + logf(exponentials));
  for (int64_t e = 0; e < experts; ++e) {
    const float balance = to_load * (counts[e] - expected) * scores.at(e) / scores.total;
    d_logits[e] += scale * (op.balance * balance * scores.slope(e) +
                            d_log_sum * expf(scores.logits[e] - scores.largest) / exponentials);
  }
}

MEGALITH_HOST_DEVICE inline void route_backward(const op::RouteBackward& op, int64_t token) {
  const op::Route& forward = op.forward;
  const Scores scores(forward, token);
  const float* weights = row_of<const float>(forward.weights, token);
  const float* d_weights = row_of<const float>(op.d_weights, token);
  float* d_logits = row_of<float>(op.d_logits, token);
  float through_divisor = 0;
  for (int64_t j = 0; j < forward.chosen.columns(); ++j)
    through_divisor += weights[j] * d_weights[j];

  const bool by_chosen = forward.scoring.normalises, by_all = !by_chosen && !scores.is_sigmoid;
  for (int64_t e = 0; e < forward.logits.columns(); ++e)
    d_logits[e] = by_all ? -through_divisor * scores.at(e) / scores.total : 0;
  for (int64_t j = 0; j < forward.chosen.columns(); ++j) {
    const int32_t e = scores.chosen[j];
    d_logits[e] +=
        weights[j] * (d_weights[j] - (by_chosen ? through_divisor : 0)) * scores.slope(e);
  }
  if (op.counts) add_losses(op, token, scores, d_logits);
}

// The row of a choice, for the operations whose `rows` may be absent.
MEGALITH_HOST_DEVICE inline int64_t row_of_choice(ConstTensor rows, int64_t choice) {
  return rows ? row_of<const int32_t>(rows, 0)[choice] : choice;
}

}  // namespace megalith::routing
