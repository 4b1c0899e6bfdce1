// One token's routing and its gradient. There is so little of it that both back ends run this code,
// with a thread for each token.
#pragma once

#include <cmath>

#include "backend/ops/experts.h"

namespace megalith::routing {

template <typename T>
MEGALITH_HOST_DEVICE T* row_of(ConstTensor tensor, int64_t row = 0) {
  return reinterpret_cast<T*>(tensor.address()) + row * tensor.columns();
}

MEGALITH_HOST_DEVICE inline float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

// A token's scores, before anything divides them.
struct Scores {
  MEGALITH_HOST_DEVICE Scores(const op::Route& op, int64_t token)
      : logits(row_of<const float>(op.logits, token)),
        chosen(row_of<const int32_t>(op.chosen, token)),
        is_sigmoid(op.scoring.is_sigmoid) {
    for (int64_t e = 0; e < op.logits.columns(); ++e) largest = fmaxf(largest, logits[e]);
    for (int64_t e = 0; e < op.logits.columns(); ++e) total += at(e);
    for (int64_t j = 0; j < op.chosen.columns(); ++j) of_chosen += at(chosen[j]);
    divisor = op.scoring.normalises ? of_chosen : is_sigmoid ? 1 : total;
  }

  MEGALITH_HOST_DEVICE float at(int64_t e) const {
    return is_sigmoid ? sigmoid(logits[e]) : expf(logits[e] - largest);
  }
  MEGALITH_HOST_DEVICE float slope(int64_t e) const {  // Of the score's logarithm.
    return is_sigmoid ? sigmoid(-logits[e]) : 1;
  }

  const float* logits;
  const int32_t* chosen;
  bool is_sigmoid;
  float largest = -INFINITY;
  float total = 1e-20F, of_chosen = 1e-20F;  // As in Megatron, since sigmoids may all be 0.
  float divisor;
};

// Goes through ids by falling key, and then by rising id, with no memory to sort them in.
struct Ranking {
  // Moves to the next id of [first, end) that is `allowed`. There must be one.
  template <typename Key, typename Allowed>
  MEGALITH_HOST_DEVICE void advance(int64_t first, int64_t end, const Key& key_of,
                                    const Allowed& allowed) {
    const Ranking last = *this;
    id = -1;
    for (int64_t other = first; other < end; ++other) {
      if (!allowed(other)) continue;
      const float value = fmaxf(key_of(other), -INFINITY);  // So that a NaN has a place too.
      const bool is_left = value < last.key || (value == last.key && other > last.id);
      if (is_left && (id < 0 || value > key)) key = value, id = other;
    }
  }

  float key = INFINITY;
  int64_t id = -1;
};

// Returns a bit for each group that the token may choose from.
template <typename Key>
MEGALITH_HOST_DEVICE uint64_t top_groups(const Scoring& scoring, int64_t size, const Key& key_of) {
  const auto any = [](int64_t) { return true; };
  // A sum is computed again at each use, since an array of them would not stay in registers.
  const auto sum_of = [&](int64_t group) {
    float sum = 0;
    Ranking best;
    for (int64_t j = 0; j < scoring.group_best; ++j) {
      best.advance(group * size, (group + 1) * size, key_of, any);
      sum += best.key;
    }
    return sum;
  };
  uint64_t bits = 0;
  Ranking best;
  for (int64_t j = 0; j < scoring.top_groups; ++j) {
    best.advance(0, scoring.groups, sum_of, any);
    bits |= uint64_t{1} << uint32_t(best.id);
  }
  return bits;
}

MEGALITH_HOST_DEVICE inline float factor_of(const op::Route& op, int64_t expert) {
  return op.scoring.factor *
         (op.expert_factors ? row_of<const float>(op.expert_factors)[expert] : 1);
}

MEGALITH_HOST_DEVICE inline void route(const op::Route& op, int64_t token) {
  const int64_t experts = op.logits.columns(), groups = op.scoring.groups;
  float* logits = row_of<float>(op.logits, token);
  for (int64_t e = 0; op.logit_bias && e < experts; ++e)
    logits[e] += row_of<const float>(op.logit_bias)[e];
  const auto key_of = [&](int64_t e) {
    if (op.choice_bias) return sigmoid(logits[e]) + row_of<const float>(op.choice_bias)[e];
    return groups > 0 ? sigmoid(logits[e]) : logits[e];
  };
  const int64_t size = groups > 0 ? experts / groups : experts;
  const uint64_t open = groups > 0 ? top_groups(op.scoring, size, key_of) : 1;

  int32_t* chosen = row_of<int32_t>(op.chosen, token);
  Ranking best;
  for (int64_t j = 0; j < op.chosen.columns(); ++j) {
    best.advance(0, experts, key_of,
                 [&](int64_t e) { return groups == 0 || (open >> e / size & 1) != 0; });
    chosen[j] = int32_t(best.id);
  }
  const Scores scores(op, token);
  for (int64_t j = 0; j < op.chosen.columns(); ++j) {
    row_of<float>(op.weights, token)[j] =
        scores.at(chosen[j]) / scores.divisor * factor_of(op, chosen[j]);
  }
}

MEGALITH_HOST_DEVICE inline void add_losses(const op::RouteBackward& op, int64_t token,
                                            const Scores& scores, float* d_logits) {
  const int64_t experts = op.d_logits.columns();
  const float* counts = row_of<const float>(op.loads.counts, op.loads.runs.of(token));
  const float weight = *row_of<const float>(op.loads.token_weights, token);
  float counted = 0, expected = 0, exponentials = 0;
  for (int64_t e = 0; e < experts; ++e) {
    counted += counts[e];
    expected += counts[e] * (scores.at(e) / scores.total);
    exponentials += expf(scores.logits[e] - scores.largest);
  }
  const float to_load = counted > 0 ? float(experts) / counted : 0;
  *row_of<float>(op.balance_losses, token) = weight * (to_load * expected);

  const float scale = weight * *row_of<const float>(op.loss_scale);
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
  const int64_t k = forward.chosen.columns();
  const float* d_weights = row_of<const float>(op.d_weights, token);
  float* d_logits = row_of<float>(op.d_logits, token);
  float* d_factors = op.d_factors ? row_of<float>(op.d_factors, token) : nullptr;
  // A choice's share is its weight before any factor.
  const auto share = [&](int64_t j) { return scores.at(scores.chosen[j]) / scores.divisor; };
  const auto d_share = [&](int64_t j) {
    return d_weights[j] * factor_of(forward, scores.chosen[j]);
  };
  float through_divisor = 0;
  for (int64_t j = 0; j < k; ++j) through_divisor += share(j) * d_share(j);

  const bool by_chosen = forward.scoring.normalises, by_all = !by_chosen && !scores.is_sigmoid;
  for (int64_t e = 0; e < forward.logits.columns(); ++e) {
    d_logits[e] = by_all ? -through_divisor * scores.at(e) / scores.total : 0;
    if (d_factors) d_factors[e] = 0;
  }
  for (int64_t j = 0; j < k; ++j) {
    const int32_t e = scores.chosen[j];
    d_logits[e] += share(j) * (d_share(j) - (by_chosen ? through_divisor : 0)) * scores.slope(e);
    if (d_factors) d_factors[e] = share(j) * d_weights[j] * forward.scoring.factor;
  }
  if (op.loads.counts) add_losses(op, token, scores, d_logits);
}

// What a row of the experts' matrices holds.
struct SortedRow {
  MEGALITH_HOST_DEVICE SortedRow(const op::SortByExpert& order, int64_t row)
      : is_in_use(row < row_of<const int32_t>(order.offsets)[order.experts()]),
        choice(is_in_use ? row_of<const int32_t>(order.choices)[row] : -1) {}

  MEGALITH_HOST_DEVICE float weight_in(ConstTensor weights) const {
    return choice < 0 ? 0 : weights ? row_of<const float>(weights)[choice] : 1;
  }

  bool is_in_use;
  int64_t choice;  // -1 for padding.
};

}  // namespace megalith::routing
