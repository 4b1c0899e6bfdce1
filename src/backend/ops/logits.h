// Operations on logits: the loss, and the choice of the next token.
#pragma once

#include <cmath>

#include "backend/ops/operand.h"

namespace megalith::op {

// x = cap · tanh(x / cap)
struct SoftCap {
  Tensor x;
  float cap = 1;

  static constexpr std::string_view kName = "SoftCap";
  Operands operands() const { return {in_place(x)}; }
  void check() const { MEGALITH_CHECK(is_matrix(x) && cap > 0); }
};

// The columns of a LogitSummary. The first and the last are -inf for a shard of no columns, and the
// label's logit is 0 if another shard has it.
enum SummaryColumn { kLogSumExp, kLabelLogit, kLargestLogit, kSummaryWidth };

// losses[t] = weights[t] · -log softmax(logits[t])[labels[t]]
struct CrossEntropy {
  Tensor logits;        // [tokens, columns]
  int64_t vocab = 0;    // Columns from here on are padding, and are ignored.
  ConstTensor labels;   // [tokens] int32
  ConstTensor weights;  // [tokens] fp32
  Tensor losses;        // [tokens] fp32
  // [1] fp32. If given, the logits are replaced by the gradient of loss_scale · the losses' sum.
  ConstTensor loss_scale;
  // For one shard of a vocabulary-parallel loss: the id of column 0, and the LogitSummary of every
  // shard in turn. Labels are global ids, every shard writes the same losses, and `vocab` may be 0.
  int64_t first_id = 0;
  ConstTensor summaries;  // [parts · tokens, kSummaryWidth] fp32. Optional.
  float soft_cap = 0;  // If the logits came from a SoftCap, the gradient goes back through it too.
  // [tokens] fp32: the token's weight if no logit is above its label's, and otherwise 0. Optional.
  Tensor correct;
  // The gradient, but not `losses`, also takes in weights[t] · z_loss · logsumexp(logits[t])².
  float z_loss = 0;

  static constexpr std::string_view kName = "CrossEntropy";
  Operands operands() const {
    return {loss_scale ? in_place(logits) : input(logits),
            input(labels),
            input(weights),
            input(loss_scale),
            input(summaries),
            output(losses),
            output(correct)};
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(logits) && vocab >= 0 && vocab <= logits.columns());
    MEGALITH_CHECK(has_form(labels, DType::kI32, logits.rows()) &&
                   has_form(weights, DType::kF32, logits.rows()));
    MEGALITH_CHECK(is_like(losses, weights) && (!loss_scale || is_scalar(loss_scale)));
    MEGALITH_CHECK(!correct || is_like(correct, weights));
    if (!summaries) return MEGALITH_CHECK(vocab > 0 && first_id == 0);
    const int64_t parts = summaries.rows() / logits.rows();
    MEGALITH_CHECK(parts > 0 &&
                   has_form(summaries, DType::kF32, {parts * logits.rows(), kSummaryWidth}));
  }
};

// What the other shards of a vocabulary-parallel loss need to know of this shard's logits.
struct LogitSummary {
  ConstTensor logits;  // [tokens, columns]
  int64_t vocab = 0;   // As in CrossEntropy: how many of these columns take part.
  ConstTensor labels;
  int64_t first_id = 0;
  Tensor out;  // [tokens, kSummaryWidth] fp32

  static constexpr std::string_view kName = "LogitSummary";
  Operands operands() const { return {input(logits), input(labels), output(out)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(logits) && vocab >= 0 && vocab <= logits.columns());
    MEGALITH_CHECK(has_form(labels, DType::kI32, logits.rows()) &&
                   has_form(out, DType::kF32, {logits.rows(), kSummaryWidth}));
  }
};

// Direct Preference Optimization (Rafailov et al., 2023). An answer's reward is beta · (its
// log-probability - the reference model's), and a pair's loss is -log sigmoid(the chosen answer's
// reward - the rejected one's).
struct Dpo {
  enum Metric { kLoss, kChosenReward, kRejectedReward, kIsRight, kMetrics };

  float beta = 0;
  ConstTensor losses;  // [tokens] fp32: each token's -log p, times `mask`.
  ConstTensor mask;    // [tokens] fp32: 1 for a token of an answer, and otherwise 0.
  // [pairs, 3] int32: the chosen answer's first token, the rejected one's, and the end of that.
  ConstTensor bounds;
  ConstTensor reference;  // [pairs, 2] fp32: the two log-probabilities under the reference model.
  ConstTensor share;      // [1] fp32: what a pair counts for in the step's mean.
  Tensor log_probs;       // [pairs, 2] fp32
  Tensor metrics;         // [pairs, kMetrics] fp32, times `share`. A pair of no tokens gets zeros.
  // [tokens] fp32. With these weights, CrossEntropy's gradient is that of the mean loss. Tokens
  // that are in no pair keep their values.
  Tensor weights;

  // Writes one pair's results, given its two sums of `losses`, and returns the chosen tokens'
  // weight.
  MEGALITH_HOST_DEVICE float finish_pair(int64_t pair, double chosen, double rejected,
                                         bool is_empty) const {
    const auto* before = reinterpret_cast<const float*>(reference.address()) + 2 * pair;
    auto* now = reinterpret_cast<float*>(log_probs.address()) + 2 * pair;
    auto* out = reinterpret_cast<float*>(metrics.address()) + kMetrics * pair;
    now[0] = -float(chosen), now[1] = -float(rejected);
    const float good = beta * (now[0] - before[0]), bad = beta * (now[1] - before[1]),
                margin = good - bad;
    const float part = is_empty ? 0 : *reinterpret_cast<const float*>(share.address());
    out[kLoss] = part * ((margin < 0 ? -margin : 0) + log1pf(expf(-fabsf(margin))));
    out[kChosenReward] = part * good;
    out[kRejectedReward] = part * bad;
    out[kIsRight] = margin > 0 ? part : 0;
    return part * beta / (1 + expf(margin));
  }

  static constexpr std::string_view kName = "Dpo";
  Operands operands() const {
    return {input(losses), input(mask),       input(bounds),   input(reference),
            input(share),  output(log_probs), output(metrics), in_place(weights)};
  }
  void check() const {
    MEGALITH_CHECK(has_form(losses, DType::kF32, losses.size()) && is_like(mask, losses) &&
                   is_like(weights, losses));
    MEGALITH_CHECK(has_form(bounds, DType::kI32, {bounds.rows(), 3}) && is_scalar(share));
    MEGALITH_CHECK(has_form(reference, DType::kF32, {bounds.rows(), 2}) &&
                   is_like(log_probs, reference));
    MEGALITH_CHECK(has_form(metrics, DType::kF32, {bounds.rows(), kMetrics}));
  }
};

// Samples a token for each row: the first at which the running sum of `odds`, the unnormalised
// probabilities, passes uniform · their total. A row's result depends on no other row.
struct Sample {
  // The id returned for a row with a NaN or infinite logit.
  static constexpr int32_t kNotFinite = -1;

  Sampling sampling;
  ConstTensor logits;  // [rows, columns] fp32. Columns past those of `odds` take no part.
  // [rows, vocab / 32, rounded up] int32: a token is in the text if bit id % 32 of word id / 32 is
  // set. Optional.
  ConstTensor seen;
  ConstTensor uniforms;  // [rows] fp32, between 0 and 1.
  Tensor odds;           // [rows, vocab] fp32. The likeliest has 1, and those ruled out have 0.
  Tensor ids;            // [rows] int32
  ConstTensor bias;      // Like `odds`. It is added after the repetition penalty. Optional.

  static constexpr std::string_view kName = "Sample";
  Operands operands() const {
    return {input(logits), input(seen), input(uniforms), output(odds), output(ids), input(bias)};
  }
  void check() const {
    const int64_t rows = logits.rows(), vocab = odds.columns();
    MEGALITH_CHECK(is_matrix(logits) && logits.type() == DType::kF32 && vocab <= logits.columns());
    MEGALITH_CHECK(vocab > 0 && has_form(odds, DType::kF32, {rows, vocab}) &&
                   has_form(ids, DType::kI32, rows));
    MEGALITH_CHECK(has_form(uniforms, DType::kF32, rows));
    MEGALITH_CHECK(!seen || has_form(seen, DType::kI32, {rows, ceil_div(vocab, 32)}));
    MEGALITH_CHECK(!bias || is_like(bias, odds));
  }
};

// The log-softmax of each row at one given token, and at its k likeliest. Of tokens that tie, the
// lower id comes first. A row with a NaN or infinite logit, or a negative id, gets NaN and id 0.
struct LogProbabilities {
  ConstTensor logits;  // [rows, columns] fp32
  int64_t vocab = 0;   // Later columns take no part.
  ConstTensor ids;     // [rows] int32
  Tensor values;       // [rows, 1 + k] fp32: that of the given token, then those of `top_ids`.
  Tensor top_ids;      // [rows, k] int32

  static constexpr std::string_view kName = "LogProbabilities";
  Operands operands() const { return {input(logits), input(ids), output(values), output(top_ids)}; }
  void check() const {
    const int64_t rows = logits.rows(), k = top_ids.columns();
    MEGALITH_CHECK(is_matrix(logits) && logits.type() == DType::kF32 && vocab <= logits.columns());
    MEGALITH_CHECK(has_form(ids, DType::kI32, rows) && k > 0 && k <= vocab);
    MEGALITH_CHECK(has_form(values, DType::kF32, {rows, 1 + k}) &&
                   has_form(top_ids, DType::kI32, {rows, k}));
  }
};

}  // namespace megalith::op
