// Conformance of the operations that train Dynamic Memory Compression.
#include <numeric>

#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using Merge = op::SoftMerge;

double sigmoid_of(double x) { return 1 / (1 + std::exp(-x)); }

struct Merged {
  Matrix qkv, key_bias, alphas, tallies;
};

Merged soft_merged(const Merge& op, const Matrix& qkv, const std::vector<int32_t>& first_key,
                   uint32_t step) {
  const Heads heads = op.heads;
  const Matrix by_head(Shape(qkv.rows(), heads.kv));
  Merged r{qkv, by_head, by_head, Matrix(Shape(qkv.rows(), Merge::kTallies))};
  Matrix weights = by_head;
  for (int64_t t = 0; t < qkv.rows(); ++t) {
    for (int64_t h = 0; h < heads.kv; ++h) {
      const int64_t key = (heads.query + h) * heads.size, last = heads.size - 1;
      const double margin = qkv(t, key + last) - op.dmc.offset;
      const double u = uniform(draw({1, step, 3}, ~0U, 500 + t, 6 + h)[0]);
      const double z = op.noise.step ? (margin + std::log(u / (1 - u))) / op.temperature
                       : margin > 0  ? 5e4
                                     : -5e4;
      if (t % op.sequence_length > first_key[t]) {
        r.alphas(t, h) = sigmoid_of(z);
        r.key_bias(t - 1, h) = z > 100 ? -z : -std::log1p(std::exp(z));
        r.tallies(t, Merge::kMerged) += z > 0;
        r.tallies(t, Merge::kMergedInGeneration) += margin > 0;
      }
      r.tallies(t, Merge::kDecisions) += 1;
      double logit = op.dmc.offset;
      for (int64_t q = h * heads.group(); q < (h + 1) * heads.group(); ++q)
        logit += std::exchange(r.qkv(t, q * heads.size + last), 0) / double(heads.group());
      weights(t, h) = sigmoid_of(logit) + 0.0078125;

      for (int64_t c = 0; c < 2 * heads.size; ++c) {
        const int64_t column = key + c % heads.size + c / heads.size * heads.kv_width();
        double sum = 0, total = 0, linked = 1;
        for (int64_t j = t; j >= 0 && j > t - op.dmc.window; linked *= r.alphas(j--, h)) {
          sum += linked * weights(j, h) * qkv(j, column);
          total += linked * weights(j, h);
        }
        r.qkv(t, column) = c == last ? 0 : sum / total;
      }
    }
  }
  return r;
}

double inner_product(const Matrix& a, const Matrix& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

TEST_P(Conformance, SoftMergeAndItsGradient) {
  constexpr int64_t kLength = 11, kTokens = 2 * kLength;
  const Heads heads{4, 2, 3};
  const Operand qkv = random({kTokens, heads.qkv_width()}, 2), d_merged = random(qkv.shape);
  const Operand d_key_bias = random({kTokens, heads.kv}, 1, kF32);
  std::vector<int32_t> first_key(kTokens);
  std::fill(first_key.end() - 4, first_key.end(), kLength - 4);
  Matrix counted(kTokens, 1);
  counted(kTokens - 1) = 0;
  const auto scalar = [&](double value) { return put(Matrix(1, value), kF32).tensor; };
  const Shape by_window(kTokens * heads.kv, 4);

  for (const bool has_noise : {false, true}) {
    const Merge merge{heads,
                      {.offset = -0.5, .window = 4},
                      0.7F,
                      {0, {1, 2, 3}, 500, 6, 0, has_noise ? put_ids({7}) : Tensor()},
                      kLength,
                      put_ids(first_key),
                      put(counted, kF32).tensor,
                      qkv.tensor,
                      blank(qkv.shape),
                      blank({by_window.rows(), Merge::kGates}, kF32),
                      blank(by_window, kF32),
                      blank(d_key_bias.shape, kF32),
                      blank({kTokens, Merge::kTallies}, kF32)};
    run(merge);
    Merged want = soft_merged(merge, qkv, first_key, 9);
    std::fill_n(&want.tallies(kTokens - 1), Merge::kTallies, 0);
    EXPECT_TRUE(near(merge.merged, want.qkv));
    EXPECT_TRUE(near(merge.key_bias, want.key_bias));
    EXPECT_EQ(get(merge.tallies).values, want.tallies.values);
    if (!has_noise) continue;

    // Two layers of three sequences. Of this pass's two, only the second is short of its target.
    Matrix counts(Shape(2, 3 * Merge::kTallies), 20);
    counts(0, 2 * Merge::kTallies) = counts(1, 2 * Merge::kTallies) = 9;
    const Tensor d_qkv = blank(qkv.shape);
    run(op::SoftMergeBackward{merge, d_merged.tensor, d_key_bias.tensor, put(counts, kF32).tensor,
                              1, scalar(0.5), scalar(0.25), scalar(320), blank(by_window, kF32),
                              d_qkv});
    const auto loss = [&](int64_t at, double change) {
      Matrix moved = qkv;
      moved.values[at] += change;
      const Merged r = soft_merged(merge, moved, first_key, 9);
      const double merges = std::accumulate(r.alphas.values.begin() + kLength * heads.kv,
                                            r.alphas.values.end() - heads.kv, 0.0);
      return inner_product(r.qkv, d_merged) + inner_product(r.key_bias, d_key_bias) -
             0.25 * 320 * merges / 40;
    };
    Matrix slopes(qkv.shape);
    for (int64_t at = 0; at < qkv.shape.size(); ++at)
      slopes.values[at] = (loss(at, 1e-5) - loss(at, -1e-5)) / 2e-5;
    EXPECT_TRUE(near(d_qkv, slopes, 1e-5));
  }
}

TEST_P(Conformance, ScaleLastChannel) {
  const Heads heads{3, 1, 5};
  Operand qkv = random({7, heads.qkv_width()});
  for (const double factor : {0.25, 0.0}) {
    run(op::ScaleLastChannel{heads, qkv.tensor,
                             factor > 0 ? put(Matrix(1, factor), kF32).tensor : Tensor()});
    for (int64_t t = 0; t < qkv.rows(); ++t) {
      for (const int64_t column : {4, 9, 14, 19}) qkv(t, column) *= factor;
    }
    EXPECT_TRUE(near(qkv.tensor, qkv));
  }
}

TEST_P(Conformance, AttentionWithAKeyBias) {
  for (const auto& [heads, length] : {std::pair(Heads{4, 2, 13}, 21), {{2, 1, 16}, 203}}) {
    const int64_t tokens = int64_t{2} * length;
    const Operand qkv = random({tokens, heads.qkv_width()}),
                  d_out = random({tokens, heads.query_width()});
    Matrix bias = random({tokens, heads.kv}, 1, kF32);
    for (double& value : bias.values) value = -std::abs(value);  // They are logs of probabilities.
    for (int64_t t = 0; t < tokens; t += 3) bias(t) = -Merge::kCertain;
    std::vector<int32_t> first_key(tokens);
    std::fill(first_key.end() - 9, first_key.end(), length - 9);
    const op::Attention forward{
        .heads = heads,
        .attention_mask = {length, put_ids(first_key), 0,
                           ConstTensor::on_host(first_key.data(), kI32, tokens)},
        .dropout = {length > 100 ? 0 : 0.3F, {1, 2, 3}},
        .qkv = qkv.tensor,
        .out = blank(d_out.shape),
        .log_sums = blank({2 * heads.query, length}, kF32),
        .key_bias = put(bias, kF32).tensor};
    const op::AttentionBackward backward{forward, d_out.tensor, blank(qkv.shape),
                                         blank(bias.shape, kF32)};
    run(forward);
    run(backward);
    const reference::AttentionResult want =
        reference::attention(forward, qkv, first_key, d_out, &bias);
    EXPECT_TRUE(near(forward.out, want.out, 4e-6 + rounding(type())));
    EXPECT_TRUE(near(backward.d_qkv, want.d_qkv, 1e-5 + 3 * rounding(type())));
    // It has no factor of 1 / sqrt(head size) to shrink the rounding of the output.
    EXPECT_TRUE(near(backward.d_key_bias, want.d_key_bias,
                     1e-5 + 3 * std::sqrt(heads.size) * rounding(type())));
  }
}

}  // namespace
}  // namespace megalith
