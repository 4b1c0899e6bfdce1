// A mixture of experts. Each token chooses k experts, and each choice has a row in the matrices
// that the experts work on. Those rows are sorted by expert, so their number never depends on the
// data.
#pragma once

#include "backend/ops/matmul.h"

namespace megalith::op {

inline bool is_floats(ConstTensor t) { return is_matrix(t) && t.type() == DType::kF32; }
inline bool is_ids(ConstTensor t) { return has_form(t, DType::kI32, {t.rows(), t.columns()}); }

// Chooses each token's k largest logits, the largest first. A tie goes to the lower expert.
struct Route {
  Scoring scoring;
  Tensor logits;   // [tokens, experts] fp32. It is only read.
  Tensor chosen;   // [tokens, k] int32
  Tensor weights;  // [tokens, k] fp32

  static constexpr std::string_view kName = "Route";
  Operands operands() const { return {input(logits), output(chosen), output(weights)}; }
  void check() const {
    MEGALITH_CHECK(is_floats(logits) && is_ids(chosen) && chosen.rows() == logits.rows());
    MEGALITH_CHECK(chosen.columns() <= logits.columns());
    MEGALITH_CHECK(has_form(weights, DType::kF32, chosen.shape()));
  }
};

// counts[g, e] = the summed weight of the tokens of group g that chose expert e. The groups are
// equal runs of tokens.
struct CountChoices {
  ConstTensor chosen;         // [tokens, k] int32
  ConstTensor token_weights;  // [tokens] fp32
  Tensor counts;              // [groups, experts] fp32

  constexpr int64_t group_size() const { return chosen.rows() / counts.rows(); }

  static constexpr std::string_view kName = "CountChoices";
  Operands operands() const { return {input(chosen), input(token_weights), output(counts)}; }
  void check() const {
    MEGALITH_CHECK(is_ids(chosen) && has_form(token_weights, DType::kF32, chosen.rows()));
    MEGALITH_CHECK(is_floats(counts) && chosen.rows() % counts.rows() == 0);
  }
};

// The gradient of the logits: through the weights, and from the router's own losses. A token's
// share of those is its weight times (balance · Σ load[e]·p[e] + z · logsumexp(logits)²). Here p is
// its scores over all experts, normalised, and load is its group's counts over their mean.
struct RouteBackward {
  Route forward;          // All of its tensors are read.
  ConstTensor d_weights;  // Like the weights.
  Tensor d_logits;        // Like the logits.

  // Optional, all together.
  ConstTensor counts, token_weights;  // As in CountChoices.
  ConstTensor loss_scale;             // [1] fp32
  Tensor balance_losses;              // [tokens] fp32: each token's share, without `balance`.
  float balance = 0, z = 0;

  static constexpr std::string_view kName = "RouteBackward";
  Operands operands() const {
    return {input(forward.logits), input(forward.chosen), input(forward.weights),
            input(d_weights),      output(d_logits),      input(counts),
            input(token_weights),  input(loss_scale),     output(balance_losses)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(is_like(d_weights, forward.weights) && is_like(d_logits, forward.logits));
    if (!counts) return;
    MEGALITH_CHECK(is_floats(counts) && counts.columns() == d_logits.columns());
    MEGALITH_CHECK(d_logits.rows() % counts.rows() == 0 && is_scalar(loss_scale));
    MEGALITH_CHECK(has_form(token_weights, DType::kF32, d_logits.rows()));
    MEGALITH_CHECK(is_like(balance_losses, token_weights));
  }
};

// Gives each choice a row, in the order of the experts and then of the tokens.
struct SortByExpert {
  ConstTensor chosen;  // [tokens, k] int32
  Tensor offsets;      // [experts + 1] int32: each expert's first row, and then the end.
  Tensor rows;         // Like `chosen`: each choice's row.
  Tensor tokens;       // [tokens · k] int32: each row's token.

  static constexpr std::string_view kName = "SortByExpert";
  Operands operands() const {
    return {input(chosen), output(offsets), output(rows), output(tokens)};
  }
  void check() const {
    MEGALITH_CHECK(is_ids(chosen) && is_like(rows, chosen));
    MEGALITH_CHECK(has_form(offsets, DType::kI32, offsets.size()) && offsets.size() > 1);
    MEGALITH_CHECK(has_form(tokens, DType::kI32, chosen.size()));
  }
};

// out[rows[i]] = weights[i] · x[rows[i]]
struct ScaleRows {
  ConstTensor x;        // [choices, width]
  ConstTensor weights;  // [tokens, k] fp32
  ConstTensor rows;     // [tokens, k] int32. If it is absent, choice i has row i.
  Tensor out;           // May be x.

  static constexpr std::string_view kName = "ScaleRows";
  Operands operands() const { return {input(x), input(weights), input(rows), output(out)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_like(out, x) && is_floats(weights));
    MEGALITH_CHECK(weights.size() == x.rows());
    MEGALITH_CHECK(!rows || has_form(rows, DType::kI32, weights.shape()));
  }
};

// sums[i] = a[rows[i]] · b[rows[i]], which is the gradient of ScaleRows' weights.
struct DotRows {
  ConstTensor a, b;  // [choices, width]
  ConstTensor rows;  // As in ScaleRows.
  Tensor sums;       // [tokens, k] fp32

  static constexpr std::string_view kName = "DotRows";
  Operands operands() const { return {input(a), input(b), input(rows), output(sums)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(a) && is_like(b, a) && is_floats(sums) && sums.size() == a.rows());
    MEGALITH_CHECK(!rows || has_form(rows, DType::kI32, sums.shape()));
  }
};

// out[t] = the sum of x's rows rows[t, 0], rows[t, 1] and so on, or out[t] += that.
struct SumRows {
  ConstTensor x;     // [choices, width]
  ConstTensor rows;  // [tokens, k] int32
  Tensor out;        // [tokens, width]
  bool accumulate = false;

  static constexpr std::string_view kName = "SumRows";
  Operands operands() const {
    return {input(x).moving(rows.columns() * out.bytes()), input(rows),
            accumulate ? in_place(out) : output(out)};
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_ids(rows));
    MEGALITH_CHECK(has_form(out, x.type(), {rows.rows(), x.columns()}));
  }
};

// One of a linear layer's three matmuls, for each expert on its own rows. The experts' weights are
// stacked: [experts · out, in].
struct GroupedMatMul {
  enum class Form {
    kOutput,          // c = a·bᵀ, where b is the weights.
    kInputGradient,   // c = a·b, likewise.
    kWeightGradient,  // c += aᵀ·b, where c is the weights' gradient.
  };
  Form form = Form::kOutput;
  ConstTensor a, b;
  Tensor c;
  ConstTensor offsets;  // As in SortByExpert.

  int64_t experts() const { return offsets.size() - 1; }
  // An expert's matmul, if it has `count` rows from `first`.
  MatMul of(int64_t expert, int64_t first, int64_t count) const {
    const Partition own{int(expert), int(experts())};
    const ConstTensor rows = a.slice(first, count);
    if (form == Form::kWeightGradient) {
      return {.a = rows,
              .b = b.slice(first, count),
              .c = c.part(own),
              .transpose_a = true,
              .accumulate = true};
    }
    return {.a = rows,
            .b = b.part(own),
            .c = c.slice(first, count),
            .transpose_b = form == Form::kOutput};
  }

  static constexpr std::string_view kName = "GroupedMatMul";
  Operands operands() const {
    return {input(a), input(b), form == Form::kWeightGradient ? in_place(c) : output(c),
            input(offsets)};
  }
  double flops() const { return of(0, 0, a.rows()).flops(); }
  void check() const {
    const bool sums_rows = form == Form::kWeightGradient;
    MEGALITH_CHECK(has_form(offsets, DType::kI32, offsets.size()) && experts() > 0);
    MEGALITH_CHECK((sums_rows ? c.rows() : b.rows()) % experts() == 0);
    MEGALITH_CHECK((sums_rows ? b.rows() : c.rows()) == a.rows());
    of(0, 0, a.rows()).check();
  }
};

}  // namespace megalith::op
