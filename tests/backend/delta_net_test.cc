// Conformance of Gated DeltaNet's operations, against their definitions token by token.
#include "backend/conformance.h"
#include "comm/layout.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// Documents of `document` tokens, which also end with each sequence.
std::vector<int32_t> first_keys(int64_t tokens, int64_t length, int64_t document) {
  std::vector<int32_t> first(tokens);
  for (int64_t t = 0; t < tokens; ++t)
    first[t] = int32_t(std::max<int64_t>(0, t % length - t % document));
  return first;
}

// Two sequences of `length` tokens as generation feeds them: a few tokens of each at a time.
struct Piece {
  std::vector<int32_t> rows, slots, indices;
};
std::vector<Piece> pieces_of(int32_t length) {
  std::vector<Piece> pieces;
  for (int32_t first = 0, count = 0; first < length; first += count) {
    count = std::min(length - first, 1 + first * 5 % 11);
    Piece& piece = pieces.emplace_back();
    for (int32_t i = 0; i < 2 * count; ++i) {
      piece.rows.push_back(i / count * length + first + i % count);
      piece.slots.push_back(2 - 2 * (i / count));
      piece.indices.push_back(first + i % count);
    }
  }
  return pieces;
}

Matrix rows_of(const Matrix& all, const std::vector<int32_t>& rows) {
  Matrix some(Shape(std::ssize(rows), all.columns()));
  for (int64_t i = 0; i < some.rows(); ++i) {
    for (int64_t j = 0; j < some.columns(); ++j) some(i, j) = all(rows[i], j);
  }
  return some;
}

TEST_P(Conformance, ConvolutionAndItsGradient) {
  constexpr int64_t kLength = 45, kTokens = 2 * kLength;
  for (const auto& [channels, taps, document] :
       {std::tuple(37, 4, 13), {136, 4, 45}, {8, 1, 45}, {19, 8, 45}}) {
    const std::vector<int32_t> first = first_keys(kTokens, kLength, document);
    const Operand x = random({kTokens, channels + 8}), weight = random({channels, taps}, 0.5),
                  dy = random({kTokens, channels});
    const Operand dx = random(x.shape), d_weight = random(weight.shape, 1, kF32);
    Matrix want_y(dy.shape), want_dx = dx, want_d_weight = d_weight;
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t t = 0; t < kTokens; ++t) want_dx(t, c) = 0;
      for (int64_t t = 0; t < kTokens; ++t) {
        const int64_t reach = std::min<int64_t>(taps - 1, t % kLength - first[t]);
        double z = 0;
        for (int64_t back = 0; back <= reach; ++back)
          z += weight(c, taps - 1 - back) * x(t - back, c);
        want_y(t, c) = z * logistic(z);
        const double dz = dy(t, c) * logistic(z) * (1 + z * logistic(-z));
        for (int64_t back = 0; back <= reach; ++back) {
          want_dx(t - back, c) += dz * weight(c, taps - 1 - back);
          want_d_weight(c, taps - 1 - back) += dz * x(t - back, c);
        }
      }
    }
    const HeadColumns columns{x.tensor, 0, 1, channels};
    op::Convolution forward{columns,
                            weight.tensor,
                            blank(dy.shape),
                            {kLength, document < kLength ? put_ids(first) : Tensor()}};
    run(forward);
    EXPECT_TRUE(near(forward.y, want_y));
    forward.y = dy.tensor;
    run(op::ConvolutionBackward{forward, columns.of(dx.tensor), d_weight.tensor});
    // The gradient before the activation is rounded once on its way.
    EXPECT_TRUE(near(dx.tensor, want_dx, 2e-6 + 3 * rounding(type())));
    EXPECT_TRUE(near(d_weight.tensor, want_d_weight, 1e-5 + 12 * rounding(type())));

    if (document < kLength) continue;
    const Tensor history = blank({3 * taps, channels});
    for (const Piece& piece : pieces_of(kLength)) {
      const Matrix want = rows_of(want_y, piece.rows);
      const Tensor y = blank(want.shape);
      run(op::Convolution{columns.of(put(rows_of(x, piece.rows)).tensor),
                          weight.tensor,
                          y,
                          {},
                          {put_ids(piece.slots), put_ids(piece.indices)},
                          history});
      EXPECT_TRUE(near(y, want));
    }
  }
}

TEST_P(Conformance, DeltaGatesAndTheirGradients) {
  constexpr int64_t kTokens = 19, kHeads = 5;
  const Operand logits = random({kTokens, 2 * kHeads}, 12), log_rate = random(kHeads),
                bias = random(kHeads), d_gates = random(logits.shape, 1, kF32);
  Matrix gates(logits.shape), d_logits(logits.shape), d_log_rate(Shape(kTokens, kHeads));
  for (int64_t t = 0; t < kTokens; ++t) {
    for (int64_t h = 0; h < kHeads; ++h) {
      const double b = logits(t, h), a = logits(t, kHeads + h) + bias(h);
      gates(t, h) = logistic(b);
      gates(t, kHeads + h) = -std::exp(log_rate(h)) * std::log1p(std::exp(a));
      d_logits(t, h) = d_gates(t, h) * logistic(b) * logistic(-b);
      d_logits(t, kHeads + h) = -d_gates(t, kHeads + h) * std::exp(log_rate(h)) * logistic(a);
      d_log_rate(t, h) = d_gates(t, kHeads + h) * gates(t, kHeads + h);
    }
  }
  op::DeltaGates forward{
      {logits.tensor, 0, 2, kHeads}, log_rate.tensor, bias.tensor, blank(logits.shape, kF32)};
  run(forward);
  EXPECT_TRUE(near(forward.gates, gates));
  forward.gates = d_gates.tensor;
  const op::DeltaGatesBackward backward{forward, forward.logits.of(blank(logits.shape)),
                                        blank(d_log_rate.shape, kF32),
                                        blank(d_log_rate.shape, kF32)};
  run(backward);
  EXPECT_TRUE(near(backward.d_logits.matrix, d_logits));
  EXPECT_TRUE(near(backward.d_log_rate, d_log_rate));
  EXPECT_TRUE(near(backward.d_bias, columns_of(d_logits, kHeads, kHeads)));
}

struct RuleCase {
  int64_t key_heads, value_heads, key_size, value_size, length, document;
  double decay;  // The usual size of -g.

  int64_t keys() const { return key_heads * key_size; }
  int64_t values() const { return value_heads * value_size; }
  op::DeltaInputs inputs(Tensor qkv, Tensor gates) const {
    return {{qkv, 0, key_heads, key_size},
            {qkv, keys(), key_heads, key_size},
            {qkv, 2 * keys(), value_heads, value_size},
            gates};
  }
};

struct RuleResult {
  Matrix out, d_qkv, d_gates;
};

// One value head of one document, forward and then back through every token's state.
void add_recurrence(const RuleCase& c, int64_t head, Span tokens, const Matrix& qkv,
                    const Matrix& gates, const Matrix& d_out, RuleResult& r) {
  const int64_t q = head * c.key_heads / c.value_heads * c.key_size, k = c.keys() + q,
                o = head * c.value_size, v = 2 * c.keys() + o, g = c.value_heads + head;
  const auto each = [&](const auto& visit) {
    for (int64_t i = 0; i < c.key_size * c.value_size; ++i)
      visit(i / c.value_size, i % c.value_size);
  };
  Matrix state(Shape(c.key_size, c.value_size)), d_state(state.shape);
  std::vector<Matrix> decayed, errors;
  for (int64_t t = tokens.first; t < tokens.end; ++t) {
    Matrix error(c.value_size);
    for (int64_t j = 0; j < c.value_size; ++j) error(j) = qkv(t, v + j);
    each([&](int64_t i, int64_t j) {
      error(j) -= (state(i, j) *= std::exp(gates(t, g))) * qkv(t, k + i);
    });
    decayed.push_back(state);
    errors.push_back(error);
    each([&](int64_t i, int64_t j) {
      r.out(t, o + j) += (state(i, j) += gates(t, head) * qkv(t, k + i) * error(j)) * qkv(t, q + i);
    });
  }
  for (int64_t t = tokens.end - 1; t >= tokens.first; --t) {
    const Matrix &before = decayed[t - tokens.first], &error = errors[t - tokens.first];
    const double beta = gates(t, head);
    each([&](int64_t i, int64_t j) {
      r.d_qkv(t, q + i) += (before(i, j) + beta * qkv(t, k + i) * error(j)) * d_out(t, o + j);
      d_state(i, j) += qkv(t, q + i) * d_out(t, o + j);
      r.d_qkv(t, k + i) += d_state(i, j) * beta * error(j);
      r.d_gates(t, head) += d_state(i, j) * qkv(t, k + i) * error(j);
      r.d_qkv(t, v + j) += d_state(i, j) * qkv(t, k + i) * beta;
    });
    each([&](int64_t i, int64_t j) {
      r.d_qkv(t, k + i) -= before(i, j) * r.d_qkv(t, v + j);
      d_state(i, j) -= qkv(t, k + i) * r.d_qkv(t, v + j);
      r.d_gates(t, g) += d_state(i, j) * before(i, j);
      d_state(i, j) *= std::exp(gates(t, g));
    });
  }
}

TEST_P(Conformance, DeltaRuleInChunksEqualsTheRecurrence) {
  const RuleCase cases[] = {{1, 1, 1, 1, 1, 1, 1},          {2, 4, 6, 10, 21, 21, 0.1},
                            {1, 2, 16, 32, 150, 150, 0.02}, {1, 1, 20, 8, 131, 50, 0.02},
                            {1, 1, 8, 8, 128, 64, 30},      {1, 1, 128, 128, 70, 5, 0.1}};
  for (const RuleCase& c : cases) {
    SCOPED_TRACE(fmt::format("case {}", &c - cases));
    const int64_t tokens = 2 * c.length;
    // As in a model, queries and keys have a length near 1, which keeps the state bounded.
    Matrix scaled = random({tokens, 2 * c.keys() + c.values()}),
           drawn = random({tokens, 2 * c.value_heads});
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t j = 0; j < 2 * c.keys(); ++j) scaled(t, j) /= std::sqrt(c.key_size);
      for (int64_t h = 0; h < c.value_heads; ++h) {
        drawn(t, h) = logistic(drawn(t, h));
        drawn(t, c.value_heads + h) = -c.decay * std::abs(drawn(t, c.value_heads + h));
      }
    }
    const Operand qkv = put(scaled), gates = put(drawn, kF32), d_out = random({tokens, c.values()});
    const std::vector<int32_t> first = first_keys(tokens, c.length, c.document);
    RuleResult want{Matrix(d_out.shape), Matrix(qkv.shape), Matrix(gates.shape)};
    for (int64_t end = tokens; end > 0;) {
      const Span document{(end - 1) / c.length * c.length + first[end - 1], end};
      for (int64_t head = 0; head < c.value_heads; ++head)
        add_recurrence(c, head, document, qkv, gates, d_out, want);
      end = document.first;
    }

    const auto heads_in = [&](Tensor out) {
      return HeadColumns{out, 0, c.value_heads, c.value_size};
    };
    op::DeltaRule rule{c.inputs(qkv.tensor, gates.tensor),
                       {c.length, c.document < c.length ? put_ids(first) : Tensor()},
                       heads_in(blank(d_out.shape))};
    rule.workspace = blank(rule.workspace_shape(/*backward=*/false), kF32);
    run(rule);
    // For 16-bit inputs, tensor cores round the factors of each product to TF32.
    const double slack = type() == kF32 || !backend_->is_gpu() ? 1e-5 : 8 * 0x1p-11;
    EXPECT_TRUE(near(rule.out.matrix, want.out, slack));

    rule.out = heads_in(d_out.tensor);
    rule.workspace = blank(rule.workspace_shape(/*backward=*/true), kF32);
    const Tensor d_qkv = blank(qkv.shape), d_gates = blank(gates.shape, kF32);
    run(op::DeltaRuleBackward{rule, rule.in.queries.of(d_qkv), rule.in.keys.of(d_qkv),
                              rule.in.values.of(d_qkv), d_gates});
    EXPECT_TRUE(near(d_qkv, want.d_qkv, 4 * slack));
    EXPECT_TRUE(near(d_gates, want.d_gates, 8 * slack));

    if (c.document < c.length) continue;
    const Tensor states = blank({3 * c.value_heads * c.key_size, c.value_size}, kF32);
    for (const Piece& piece : pieces_of(int32_t(c.length))) {
      const Matrix some = rows_of(want.out, piece.rows);
      const Tensor out = blank(some.shape);
      run(op::DeltaSteps{c.inputs(put(rows_of(qkv, piece.rows)).tensor,
                                  put(rows_of(gates, piece.rows), kF32).tensor),
                         {put_ids(piece.slots), put_ids(piece.indices)},
                         states,
                         heads_in(out)});
      EXPECT_TRUE(near(out, some, 1e-5));
    }
  }
}

}  // namespace
}  // namespace megalith
