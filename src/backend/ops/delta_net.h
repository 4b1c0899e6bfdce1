// The operations of Gated DeltaNet (Yang et al., 2024). Each value head keeps a state S, of
// [key size, value size], which is 0 at the start of a document. For each token:
//
//   S = exp(g)·S      S += β·k·(v - Sᵀk)ᵀ      out = Sᵀq
#pragma once

#include <cmath>

#include "backend/ops/heads.h"
#include "backend/ops/kv_cache.h"

namespace megalith {

// Where documents begin among the rows of a training batch, as in AttentionMask.
struct Documents {
  int64_t sequence_length = 0;
  ConstTensor first_key;  // [tokens] int32. Optional.

  // How many tokens of its document come before a token. `first_keys` is the data of `first_key`.
  constexpr int64_t before(int64_t token, const int32_t* first_keys) const {
    return token % sequence_length - (first_key ? first_keys[token] : 0);
  }
  bool describes(int64_t tokens) const {
    return sequence_length > 0 && tokens % sequence_length == 0 &&
           (!first_key || op::has_form(first_key, DType::kI32, tokens));
  }
};

namespace op {

inline constexpr int64_t kMostTaps = 8;

// y = silu(the causal convolution of each channel of x), within a document. The last tap is the
// token's own.
struct Convolution {
  ConstHeadColumns x;  // One head.
  ConstTensor weight;  // [channels, taps]. On a CPU it may be 16-bit beside an fp32 x.
  Tensor y;            // [tokens, channels]
  Documents documents;
  // For generation, in place of `documents`. A sequence's token i is kept in its row i % taps.
  TokenSlots token_slots;
  Tensor history;  // [slots · taps, channels]

  constexpr int64_t taps() const { return weight.columns(); }

  static constexpr std::string_view kName = "Convolution";
  Operands operands() const {
    return {input(x.columns()),
            input(weight),
            input(documents.first_key),
            input(token_slots.slots),
            input(token_slots.indices),
            scratch(history),
            output(y)};
  }
  void check() const {
    MEGALITH_CHECK(has_heads_like(x, y) && has_heads_like(y, x) && is_matrix(weight));
    MEGALITH_CHECK(weight.rows() == x.size && taps() <= kMostTaps && widens_to(weight, y.type()));
    MEGALITH_CHECK(history ? token_slots.describes(y) &&
                                 has_form(history, y.type(), {history.rows(), x.size})
                           : documents.describes(y.rows()));
  }
};

struct ConvolutionBackward {
  Convolution forward;  // Its y is the gradient of y, and is left undefined.
  HeadColumns dx;
  Tensor d_weight;  // += [channels, taps] fp32. Optional.

  static constexpr std::string_view kName = "ConvolutionBackward";
  Operands operands() const {
    return {input(forward.x.columns()),
            input(forward.weight),
            input(forward.documents.first_key),
            scratch(forward.y).moving(forward.y.bytes()),
            written(dx),
            in_place(d_weight)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(!forward.history && has_heads_like(dx, forward.x));
    MEGALITH_CHECK(!d_weight || has_form(d_weight, DType::kF32, forward.weight.shape()));
  }
};

// One token's gates for one head, and their derivatives by the logits b and a.
struct DeltaGate {
  MEGALITH_HOST_DEVICE DeltaGate(float b, float a, float log_rate, float bias)
      : beta(1 / (1 + expf(-b))), beta_slope(beta / (1 + expf(b))) {
    const float x = a + bias, rate = expf(log_rate);
    g = -rate * (x > 20 ? x : log1pf(expf(x)));
    g_slope = -rate / (1 + expf(-x));
  }

  float beta, beta_slope, g = 0, g_slope = 0;
};

// β = sigmoid(b), and g = -exp(log_rate) · softplus(a + bias), for each value head.
struct DeltaGates {
  ConstHeadColumns logits;     // Two heads: b, then a.
  ConstTensor log_rate, bias;  // [heads]
  Tensor gates;                // [tokens, 2 · heads] fp32: β, then g.

  static constexpr std::string_view kName = "DeltaGates";
  Operands operands() const {
    return {input(logits.columns()), input(log_rate), input(bias), output(gates)};
  }
  void check() const {
    MEGALITH_CHECK(has_heads_like(logits, logits) && logits.count == 2 && is_like(bias, log_rate));
    MEGALITH_CHECK(has_form(log_rate, logits.matrix.type(), logits.size));
    MEGALITH_CHECK(has_form(gates, DType::kF32, {logits.tokens(), 2 * logits.size}));
  }
};

struct DeltaGatesBackward {
  DeltaGates forward;  // Its `gates` are their gradient, and are only read.
  HeadColumns d_logits;
  Tensor d_log_rate, d_bias;  // [tokens, heads] fp32: each token's term of those gradients.

  static constexpr std::string_view kName = "DeltaGatesBackward";
  Operands operands() const {
    return {input(forward.logits.columns()),
            input(forward.log_rate),
            input(forward.bias),
            input(forward.gates),
            written(d_logits),
            output(d_log_rate),
            output(d_bias)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(has_heads_like(d_logits, forward.logits) && is_like(d_bias, d_log_rate));
    MEGALITH_CHECK(has_form(d_log_rate, DType::kF32, {d_logits.tokens(), d_logits.size}));
  }
};

// Value head h uses query and key head h / group().
struct DeltaInputs {
  ConstHeadColumns queries, keys, values;
  ConstTensor gates;  // From DeltaGates.

  constexpr int64_t group() const { return values.count / keys.count; }

  Operands and_then(Operands more) const {
    more.insert(more.end(), {input(queries.columns()), input(keys.columns()),
                             input(values.columns()), input(gates)});
    return more;
  }
  void check(const ConstHeadColumns& out) const {
    MEGALITH_CHECK(has_heads_like(queries, keys) && has_heads_like(keys, queries));
    MEGALITH_CHECK(has_heads_like(values, out) && has_heads_like(out, values));
    MEGALITH_CHECK(keys.matrix.type() == values.matrix.type() && keys.tokens() == values.tokens());
    MEGALITH_CHECK(values.count % keys.count == 0 &&
                   has_form(gates, DType::kF32, {values.tokens(), 2 * values.count}));
  }
};

// The rule over whole sequences, a chunk of tokens at a time. backend/delta_rule.h has the method.
struct DeltaRule {
  static constexpr int64_t kChunk = 64;

  DeltaInputs in;
  Documents documents;
  HeadColumns out;
  Tensor workspace;  // fp32, of workspace_shape().

  // Matrices are padded to whole tiles of tensor cores, which are whole vectors on a CPU.
  constexpr int64_t key_width() const { return round_up(in.keys.size, 16); }
  constexpr int64_t value_width() const { return round_up(in.values.size, 16); }
  constexpr int64_t sequences() const { return out.tokens() / documents.sequence_length; }
  constexpr int64_t chunks() const { return ceil_div(documents.sequence_length, kChunk); }
  // A row for each chunk of each value head of each sequence.
  Shape workspace_shape(bool backward) const {
    const int64_t kept = backward ? (2 * key_width() + 3 * kChunk) * value_width() : 0;
    return {sequences() * out.count * chunks(), 3 * kChunk * (kChunk + 1) + kept};
  }

  static constexpr std::string_view kName = "DeltaRule";
  Operands operands() const {
    return in.and_then({input(documents.first_key), scratch(workspace), written(out)});
  }
  // Three products with the state, and four within a chunk.
  double flops() const {
    return 2 * double(out.total()) *
           double(3 * in.keys.size * out.size + 2 * kChunk * (in.keys.size + out.size));
  }
  void check(bool backward = false) const {
    in.check(out);
    MEGALITH_CHECK(documents.describes(out.tokens()) && workspace.address() % 32 == 0);
    MEGALITH_CHECK(has_form(workspace, DType::kF32, workspace_shape(backward)));
  }
};

struct DeltaRuleBackward {
  DeltaRule forward;  // Its `out` is the gradient of the output, and is only read.
  HeadColumns d_queries, d_keys, d_values;
  Tensor d_gates;

  static constexpr std::string_view kName = "DeltaRuleBackward";
  Operands operands() const {
    return forward.in.and_then({input(forward.documents.first_key), input(forward.out.columns()),
                                scratch(forward.workspace), written(d_queries), written(d_keys),
                                written(d_values), output(d_gates)});
  }
  double flops() const { return 2 * forward.flops(); }  // Recomputing the states is not counted.
  void check() const {
    forward.check(/*backward=*/true);
    DeltaInputs{d_queries, d_keys, d_values, d_gates}.check(forward.out);
    MEGALITH_CHECK(has_heads_like(d_keys, forward.in.keys));
  }
};

// The rule token by token, for generation. A sequence's first token clears its state.
struct DeltaSteps {
  DeltaInputs in;
  TokenSlots token_slots;
  Tensor states;  // [slots · value heads · key size, value size] fp32
  HeadColumns out;

  static constexpr std::string_view kName = "DeltaSteps";
  Operands operands() const {
    return in.and_then(
        {input(token_slots.slots), input(token_slots.indices), scratch(states), written(out)});
  }
  void check() const {
    in.check(out);
    MEGALITH_CHECK(token_slots.describes(out.matrix) &&
                   states.rows() % (out.count * in.keys.size) == 0);
    MEGALITH_CHECK(has_form(states, DType::kF32, {states.rows(), out.size}));
  }
};

}  // namespace op
}  // namespace megalith
