// The router of a mixture of experts, which chooses k experts for each token and weighs them.
#pragma once

#include "backend/ops/operand.h"

namespace megalith::op {

inline bool is_floats(ConstTensor t) { return is_matrix(t) && t.type() == DType::kF32; }
inline bool is_ids(ConstTensor t) { return has_form(t, DType::kI32, {t.rows(), t.columns()}); }

// Chooses each token's k best experts, the best first. A tie goes to the lower expert.
struct Route {
  Scoring scoring;
  Tensor logits;   // [tokens, experts] fp32
  Tensor chosen;   // [tokens, k] int32
  Tensor weights;  // [tokens, k] fp32
  // Each of these is [experts] fp32, and optional.
  ConstTensor logit_bias;      // It is first added to the logits, in place.
  ConstTensor choice_bias;     // It is added to the sigmoids for the choice, and not the weights.
  ConstTensor expert_factors;  // They multiply the weights.

  static constexpr std::string_view kName = "Route";
  Operands operands() const {
    return {logit_bias ? in_place(logits) : input(logits),
            output(chosen),
            output(weights),
            input(logit_bias),
            input(choice_bias),
            input(expert_factors)};
  }
  void check() const {
    const int64_t experts = logits.columns(), groups = scoring.groups;
    MEGALITH_CHECK(is_floats(logits) && is_ids(chosen) && chosen.rows() == logits.rows());
    MEGALITH_CHECK(chosen.columns() <= experts && has_form(weights, DType::kF32, chosen.shape()));
    for (const ConstTensor each : {logit_bias, choice_bias, expert_factors})
      MEGALITH_CHECK(!each || has_form(each, DType::kF32, experts));
    MEGALITH_CHECK(scoring.is_sigmoid || !(choice_bias || groups > 0));
    if (groups == 0) return;
    MEGALITH_CHECK(groups <= Scoring::kMostGroups && experts % groups == 0);
    MEGALITH_CHECK(scoring.top_groups <= groups && scoring.group_best <= experts / groups);
    MEGALITH_CHECK(chosen.columns() <= scoring.top_groups * (experts / groups));
  }
};

// Equal runs of tokens, such as the rows of a batch, of which a rank may have only some tokens.
struct TokenRuns {
  int64_t length = 1;
  int64_t first_token = 0;  // The rank's, counted from the start of the first run.

  constexpr int64_t of(int64_t token) const { return (first_token + token) / length; }
};

// counts[r, e] = how many tokens of run r chose expert e. Those of weight 0 do not count.
struct CountChoices {
  ConstTensor chosen;         // [tokens, k] int32
  ConstTensor token_weights;  // [tokens] fp32
  TokenRuns runs;
  Tensor counts;  // [runs, experts] fp32

  static constexpr std::string_view kName = "CountChoices";
  Operands operands() const { return {input(chosen), input(token_weights), output(counts)}; }
  void check() const {
    MEGALITH_CHECK(is_ids(chosen) && has_form(token_weights, DType::kF32, chosen.rows()));
    MEGALITH_CHECK(is_floats(counts) && runs.of(chosen.rows() - 1) < counts.rows());
  }
};

// The gradient of the logits: through the weights, and from the router's own losses. A token's
// share of those is its weight times (balance · Σ load[e]·p[e] + z · logsumexp(logits)²). Here p is
// its scores over all experts, normalised, and load is its run's counts over their mean.
struct RouteBackward {
  Route forward;          // Its tensors are only read.
  ConstTensor d_weights;  // Like the weights.
  Tensor d_logits;        // Like the logits.
  Tensor d_factors;       // Likewise, with each token's term. Optional.

  // Optional, all together.
  CountChoices loads;      // Its counts are read, and its choices are not.
  ConstTensor loss_scale;  // [1] fp32
  Tensor balance_losses;   // [tokens] fp32: each token's share, without `balance`.
  float balance = 0, z = 0;

  static constexpr std::string_view kName = "RouteBackward";
  Operands operands() const {
    return {input(forward.logits), input(forward.chosen),      input(forward.expert_factors),
            input(d_weights),      output(d_logits),           output(d_factors),
            input(loads.counts),   input(loads.token_weights), input(loss_scale),
            output(balance_losses)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(is_like(d_weights, forward.weights) && is_like(d_logits, forward.logits));
    MEGALITH_CHECK(!d_factors || is_like(d_factors, d_logits));
    if (!loads.counts) return;
    loads.check();
    MEGALITH_CHECK(loads.counts.columns() == d_logits.columns() && is_scalar(loss_scale));
    MEGALITH_CHECK(has_form(balance_losses, DType::kF32, d_logits.rows()));
    MEGALITH_CHECK(is_like(loads.token_weights, balance_losses));
  }
};

// out[t] = weights[t] · x[t]
struct ScaleRows {
  ConstTensor x;        // [tokens, width]
  ConstTensor weights;  // [tokens, 1] fp32
  Tensor out;           // May be x.

  static constexpr std::string_view kName = "ScaleRows";
  Operands operands() const { return {input(x), input(weights), output(out)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_like(out, x));
    MEGALITH_CHECK(has_form(weights, DType::kF32, {x.rows(), 1}));
  }
};

}  // namespace megalith::op
