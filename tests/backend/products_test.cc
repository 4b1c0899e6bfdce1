// Conformance of matrix products and attention.
#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

TEST_P(Conformance, MatMul) {
  struct Size {
    int64_t m, n, k;
  };
  // On the CPU, 250 columns leave tiles to spare, and the last three each pass a blocking limit.
  const Size sizes[] = {{1, 1, 1},    {3, 37, 29},  {23, 71, 45}, {64, 128, 64},
                        {70, 250, 9}, {2200, 9, 7}, {7, 3100, 5}, {35, 35, 1100}};
  for (const auto [m, n, k] : sizes) {
    const Operand a = random({m, k}, 1 / std::sqrt(k)), b = random({k, n}), bias = random(n);
    const Tensor as[] = {a.tensor, put(transposed(a)).tensor},
                 bs[] = {b.tensor, put(transposed(b)).tensor};
    const Matrix want = product(a, b);
    for (const int form : {0, 1, 2, 3}) {
      SCOPED_TRACE(fmt::format("{}x{}x{}, form {}", m, n, k, form));
      const auto multiply = [&](Tensor c, ConstTensor added, bool accumulate) {
        run(op::MatMul{as[form / 2], bs[form % 2], added, c, form / 2 == 1, form % 2 == 1,
                       accumulate});
        return c;
      };
      EXPECT_TRUE(near(multiply(blank({m, n}), bias.tensor, false), want + bias, 4e-6));
      for (const DType out : {type(), kF32}) {
        const Operand old = random({m, n}, 1, out);
        EXPECT_TRUE(near(multiply(blank({m, n}, out), {}, false), want, 4e-6));
        EXPECT_TRUE(near(multiply(old.tensor, {}, true), want + old, 4e-6));
      }
    }
  }
}

TEST_P(Conformance, ACpuReadsWeightsInTheirStoredType) {
  if (backend_->is_gpu()) return;
  const Operand weight = random({203, 75}), bias = random(203, 1, kF32);
  for (const int64_t m : {1, 2, 7, 24, 25}) {  // Up to 24 rows, the weight is not packed.
    const Operand a = random({m, 75}, 0.1, kF32);
    const Tensor c = blank({m, 203}, kF32);
    run(op::MatMul{a.tensor, weight.tensor, bias.tensor, c, false, /*transpose_b=*/true});
    EXPECT_TRUE(near(c, product(a, transposed(weight)) + bias, 4e-6)) << m;
  }
  const Tensor row = blank({1, 75}, kF32);
  run(op::Gather{weight.tensor, put_ids({9}), row});
  EXPECT_TRUE(near(row, columns_of(transposed(weight), 9, 1), 0));
}

TEST_P(Conformance, MatMulTakesSomeColumnsAndLeavesTheRest) {
  constexpr int64_t kN = 24, kK = 40, kFirstOfA = 8, kFirstOfC = 16;
  for (const int64_t m : {2, 32}) {
    for (const bool transpose_a : {false, true}) {
      const Shape used = transpose_a ? Shape(kK, m) : Shape(m, kK);
      const Operand a = random({used.rows(), used.columns() + 24}, 0.2), b = random({kN, kK});
      const Operand c = random({m, kN + 24});
      Matrix want = c;
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t j = 0; j < kN; ++j) {
          for (int64_t k = 0; k < kK; ++k) {
            want(i, kFirstOfC + j) +=
                (transpose_a ? a(k, kFirstOfA + i) : a(i, kFirstOfA + k)) * b(j, k);
          }
        }
      }
      run(op::MatMul{a.tensor,
                     b.tensor,
                     {},
                     c.tensor,
                     transpose_a,
                     /*transpose_b=*/true,
                     /*accumulate=*/true,
                     kFirstOfA,
                     kFirstOfC});
      EXPECT_TRUE(near(c.tensor, want, 4e-6));
    }
  }
}

TEST_P(Conformance, AttentionAndItsGradient) {
  struct Case {
    Heads heads;
    int64_t sequences, length, window = 0, document = 0;
    float dropout = 0;
  };
  const Case cases[] = {{.heads = {1, 1, 1}, .sequences = 1, .length = 1},
                        {.heads = {4, 2, 13}, .sequences = 2, .length = 21},
                        {.heads = {2, 1, 8}, .sequences = 1, .length = 203},
                        {.heads = {2, 2, 64}, .sequences = 2, .length = 64},
                        {.heads = {1, 1, 136}, .sequences = 1, .length = 35},
                        {.heads = {2, 1, 16}, .sequences = 1, .length = 150, .window = 37},
                        {.heads = {2, 1, 16}, .sequences = 2, .length = 131, .document = 50},
                        {.heads = {3, 1, 10},
                         .sequences = 2,
                         .length = 99,
                         .window = 60,
                         .document = 71,
                         .dropout = 0.3F}};
  for (const Case& c : cases) {
    SCOPED_TRACE(fmt::format("case {}", &c - cases));
    const int64_t tokens = c.sequences * c.length;
    const Operand qkv = random({tokens, c.heads.qkv_width()});
    const Operand d_out = random({tokens, c.heads.query_width()});
    std::vector<int32_t> first_key;
    for (int64_t t = 0; c.document && t < tokens; ++t) {
      first_key.push_back(int32_t(std::max<int64_t>(0, t % c.length - t % c.document)));
    }
    const op::Attention forward{c.heads,
                                {c.length, c.document ? put_ids(first_key) : Tensor(), c.window},
                                {c.dropout, {1, 2, 3}, 500, 6},
                                qkv.tensor,
                                blank(d_out.shape),
                                blank({c.sequences * c.heads.query, c.length}, kF32)};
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
