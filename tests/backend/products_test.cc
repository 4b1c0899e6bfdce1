// Conformance of attention.
#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

TEST_P(Conformance, AttentionAndItsGradient) {
  struct Case {
    Heads heads;
    int64_t sequences, length, window = 0, document = 0;
    float dropout = 0, soft_cap = 0;
  };
  const Case cases[] = {
      {.heads = {1, 1, 1}, .sequences = 1, .length = 1},
      {.heads = {4, 2, 13}, .sequences = 2, .length = 21},
      {.heads = {2, 1, 8}, .sequences = 1, .length = 203},
      {.heads = {2, 2, 64}, .sequences = 2, .length = 64},
      {.heads = {1, 1, 136}, .sequences = 1, .length = 35},
      {.heads = {2, 1, 256}, .sequences = 1, .length = 70},
      {.heads = {2, 1, 512}, .sequences = 1, .length = 70, .document = 45},
      {.heads = {4, 2, 64}, .sequences = 2, .length = 128, .document = 5},
      {.heads = {2, 1, 16}, .sequences = 1, .length = 150, .window = 37},
      {.heads = {2, 1, 16}, .sequences = 2, .length = 131, .document = 50},
      {.heads = {3, 1, 10},
       .sequences = 2,
       .length = 99,
       .window = 60,
       .document = 71,
       .dropout = 0.3F},
      {.heads = {2, 1, 24}, .sequences = 1, .length = 90, .window = 70, .soft_cap = 1.5F}};
  for (const Case& c : cases) {
    SCOPED_TRACE(fmt::format("case {}", &c - cases));
    const int64_t tokens = c.sequences * c.length;
    const Operand qkv = random({tokens, c.heads.qkv_width()});
    const Operand d_out = random({tokens, c.heads.query_width()});
    std::vector<int32_t> first_key;
    for (int64_t t = 0; c.document && t < tokens; ++t) {
      first_key.push_back(int32_t(std::max<int64_t>(0, t % c.length - t % c.document)));
    }
    AttentionMask visible{.sequence_length = c.length, .window = c.window};
    if (c.document) {
      visible.first_key = put_ids(first_key);
      visible.host_first_key = ConstTensor::on_host(first_key.data(), kI32, tokens);
    }
    const op::Attention forward{c.heads,
                                visible,
                                {c.dropout, {1, 2, 3}, 500, 6},
                                qkv.tensor,
                                blank(d_out.shape),
                                blank({c.sequences * c.heads.query, c.length}, kF32),
                                c.soft_cap};
    const Tensor d_qkv = blank(qkv.shape), again = blank(qkv.shape);
    run(forward);
    run(op::AttentionBackward{forward, d_out.tensor, d_qkv});
    run(op::AttentionBackward{forward, d_out.tensor, again});

    // The backward pass reads the rounded output, and tensor cores round the probabilities too.
    const AttentionResult want = attention(forward, qkv, first_key, d_out);
    EXPECT_TRUE(near(forward.log_sums, want.log_sums, 1e-5));
    EXPECT_TRUE(near(forward.out, want.out, 4e-6 + rounding(type())));
    EXPECT_TRUE(near(d_qkv, want.d_qkv, 1e-5 + 3 * rounding(type())));
    EXPECT_EQ(get(d_qkv).values, get(again).values);
  }
}

// A library may draw its own mask. Whatever it is, out = M·V and dV = Mᵀ·d_out for one matrix M, so
// the two passes agree on it only if Σ d_out∘out = Σ dV∘V.
TEST_P(Conformance, AttentionDropoutIsTheSameInBothPasses) {
  const Heads heads{2, 1, 64};
  const Operand qkv = random({64, heads.qkv_width()});
  op::Attention forward{
      heads, {64}, {}, qkv.tensor, blank({64, heads.query_width()}), blank({2, 64}, kF32)};
  run(forward);
  const Matrix undropped = get(forward.out);
  forward.dropout = {0.3F, {1, 2, 3}};
  run(forward);
  const Operand out = put(get(forward.out));  // As d_out, so that the sum cannot cancel.
  const Tensor d_qkv = blank(qkv.shape);
  run(op::AttentionBackward{forward, out.tensor, d_qkv});

  const Matrix gradient = get(d_qkv);
  double through_out = 0, through_values = 0;
  for (const double value : out.values) through_out += value * value;
  for (int64_t t = 0; t < qkv.rows(); ++t) {
    for (int64_t j = qkv.columns() - heads.kv_width(); j < qkv.columns(); ++j)
      through_values += gradient(t, j) * qkv(t, j);
  }
  EXPECT_NEAR(through_values / through_out, 1, 1e-5 + rounding(type()));
  EXPECT_NE(out.values, undropped.values);
}

}  // namespace
}  // namespace megalith
