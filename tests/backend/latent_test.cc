// Conformance of what gpt-oss and DeepSeek-V3 add to attention.
#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;

TEST_P(Conformance, AttentionSinks) {
  constexpr int64_t kLength = 5, kTokens = 10;
  constexpr Heads kHeads{4, 2, 7};
  const Operand out = random({kTokens, kHeads.query_width()}), d_out = random(out.shape);
  const Operand log_sums = random({2 * kHeads.query, kLength}, 2, kF32),
                sinks = random(kHeads.query, 2);
  const op::AttentionSinks forward{{.heads = kHeads,
                                    .attention_mask = {kLength},
                                    .qkv = blank({kTokens, kHeads.qkv_width()}),
                                    .out = out.tensor,
                                    .log_sums = log_sums.tensor},
                                   sinks.tensor};
  const op::AttentionSinksBackward backward{forward, d_out.tensor,
                                            blank({kTokens, kHeads.query}, kF32)};
  run(forward);
  run(backward);

  const Matrix stored = get(out.tensor);
  Matrix want = out, want_log_sums = log_sums, d_sinks(backward.d_sinks.shape());
  for (int64_t t = 0; t < kTokens; ++t) {
    for (int64_t h = 0; h < kHeads.query; ++h) {
      double& log_sum = want_log_sums(t / kLength * kHeads.query + h, t % kLength);
      const double total = std::exp(log_sum) + std::exp(sinks(h)),
                   lost = std::exp(sinks(h)) / total;
      log_sum = std::log(total);
      for (int64_t j = h * kHeads.size; j < (h + 1) * kHeads.size; ++j) {
        want(t, j) *= 1 - lost;
        d_sinks(t, h) -= lost * stored(t, j) * d_out(t, j);
      }
    }
  }
  EXPECT_TRUE(near(out.tensor, want));
  EXPECT_TRUE(near(log_sums.tensor, want_log_sums));
  EXPECT_TRUE(near(backward.d_sinks, d_sinks));
}

TEST_P(Conformance, JoinLatentHeads) {
  constexpr int64_t kTokens = 3, kHeads = 2, kSize = 7;
  for (const bool adjacent : {true, false}) {
    const std::array parts{random({kTokens, kHeads * kSize}), random({kTokens, kHeads * 8}),
                           random({kTokens, 4})};
    const Operand d_qkv = random({kTokens, 3 * kHeads * kSize});
    const std::array turned = adjacent ? std::array{0, 2, 1, 3} : std::array{0, 1, 2, 3};
    Matrix qkv(d_qkv.shape);
    std::array gradients{Matrix(parts[0].shape), Matrix(parts[1].shape), Matrix(parts[2].shape)};
    const auto link = [&](int part, int64_t from, int64_t to, double factor = 1) {
      for (int64_t t = 0; t < kTokens; ++t) {
        qkv(t, to) = factor * parts[part](t, from);
        gradients[part](t, from) += factor * d_qkv(t, to);
      }
    };
    for (int64_t h = 0; h < kHeads; ++h) {
      const int64_t query = h * kSize, key = query + kHeads * kSize, value = key + kHeads * kSize;
      for (int i = 0; i < 4; ++i)
        link(0, query + 3 + turned[i], query + i, 1.5), link(2, turned[i], key + i);
      for (int i = 0; i < 3; ++i)
        link(0, query + i, query + 4 + i, 1.5), link(1, 8 * h + i, key + 4 + i);
      for (int i = 0; i < 5; ++i) link(1, 8 * h + 3 + i, value + i);
    }
    op::JoinLatentHeads join{{3, 4, 5, adjacent}, 1.5,
                             parts[0].tensor,     parts[1].tensor,
                             parts[2].tensor,     blank(qkv.shape)};
    run(join);
    EXPECT_TRUE(near(join.qkv, qkv));
    join.qkv = d_qkv.tensor;
    join.backward = true;
    run(join);
    for (int part = 0; part < 3; ++part) EXPECT_TRUE(near(parts[part].tensor, gradients[part]));
  }
}

// On a GPU, cuDNN is given only the channels that are in use.
TEST_P(Conformance, AttentionWithValuesThatEndInZeros) {
  constexpr int64_t kLength = 12;
  constexpr Heads kHeads{1, 1, 192};
  Matrix values = random({kLength, kHeads.qkv_width()}), gradient = random({kLength, 192});
  for (int64_t t = 0; t < kLength; ++t) {
    std::fill_n(&values(t, 2 * 192 + 128), 64, 0);
    std::fill_n(&gradient(t, 128), 64, 0);
  }
  for (const std::vector<int32_t>& first_key :
       {std::vector<int32_t>(), {0, 0, 0, 0, 0, 5, 5, 5, 8, 8, 8, 8}}) {
    op::Attention forward{.heads = kHeads,
                          .attention_mask = {kLength},
                          .qkv = put(values).tensor,
                          .out = blank(gradient.shape),
                          .log_sums = blank({1, kLength}, kF32),
                          .value_size = 128};
    if (!first_key.empty())
      forward.attention_mask = {kLength, put_ids(first_key), 0,
                                ConstTensor::on_host(first_key.data(), kI32, kLength)};
    const op::AttentionBackward backward{forward, put(gradient).tensor, blank(values.shape)};
    run(forward);
    run(backward);
    const reference::AttentionResult want =
        reference::attention(forward, values, first_key, gradient);
    EXPECT_TRUE(near(forward.out, want.out, 2e-6 + 2 * rounding(type())));
    EXPECT_TRUE(near(backward.d_qkv, want.d_qkv, 2e-6 + 4 * rounding(type())));
  }
}

}  // namespace
}  // namespace megalith
