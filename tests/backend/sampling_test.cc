// Sampling, against its definition: in double precision, and with a sort.
#include <algorithm>
#include <numeric>
#include <set>

#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;

std::vector<double> odds_by_sorting(std::vector<double> scores, const Sampling& sampling,
                                    const std::set<int32_t>& seen) {
  for (const int32_t id : seen) {
    const double penalty = sampling.repetition_penalty;
    scores[id] = float(scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty);
  }
  std::vector<int32_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t id) { return scores[id]; });

  std::vector<double> odds(scores.size());
  odds[order[0]] = 1;
  if (sampling.temperature == 0) return odds;
  const bool all = sampling.top_k == 0 || sampling.top_k > std::ssize(order);
  const double least = scores[all ? order.back() : order[sampling.top_k - 1]];
  for (const int32_t id : order) {
    if (scores[id] >= least)
      odds[id] = std::exp((scores[id] - scores[order[0]]) / sampling.temperature);
  }
  if (sampling.top_p == 1) return odds;
  const double wanted = sampling.top_p * std::accumulate(odds.begin(), odds.end(), 0.0);
  for (double kept = 0; const int32_t id : order) {
    if (kept > 0 && kept >= wanted) odds[id] = 0;
    kept += odds[id];
  }
  return odds;
}

// What op::Sample is given and must give. Each row aims at the middle of some token's share.
struct Draws {
  Draws(const Matrix& logits, int64_t vocab, const Sampling& sampling)
      : odds(Shape(logits.rows(), vocab)), uniforms(logits.rows()) {
    const int64_t words = ceil_div(vocab, 32);
    seen.resize(logits.rows() * words);
    for (int64_t row = 0; row < logits.rows(); ++row) {
      std::set<int32_t> text;
      for (auto id = int32_t(row); id < vocab; id += 3) text.insert(id);
      for (const int32_t id : text) seen[row * words + id / 32] |= 1 << id % 32;
      const auto first = logits.values.begin() + row * logits.columns();
      const std::vector<double> mine = odds_by_sorting({first, first + vocab}, sampling, text);
      std::ranges::copy(mine, &odds(row));

      const double total = std::accumulate(mine.begin(), mine.end(), 0.0);
      std::vector<int32_t> wide;  // Those whose shares fp32 cannot miss.
      for (int32_t id = 0; id < vocab; ++id) {
        if (mine[id] > 1e-5 * total) wide.push_back(id);
      }
      const int32_t id = ids.emplace_back(wide[(wide.size() - 1) * row / (logits.rows() - 1)]);
      uniforms(row) = std::accumulate(mine.begin(), mine.begin() + id, mine[id] / 2) / total;
    }
  }

  Matrix odds, uniforms;
  std::vector<int32_t> seen, ids;
};

std::vector<int32_t> ids_in(ConstTensor ids, Queue& queue) {
  std::vector<int32_t> values(ids.size());
  queue.run(op::Copy{ids, Tensor::on_host(values.data(), kI32, ids.shape())});
  queue.wait();
  return values;
}

// Logits are always fp32 here. Those of a 16-bit model are coarse, and so often tie.
TEST_P(Conformance, Sample) {
  const auto check = [&](const Matrix& logits, int64_t vocab, const Sampling& sampling) {
    SCOPED_TRACE(fmt::format("{} tokens, penalty {}, temperature {}, top-k {}, top-p {}", vocab,
                             sampling.repetition_penalty, sampling.temperature, sampling.top_k,
                             sampling.top_p));
    const Draws want(logits, vocab, sampling);
    const int64_t rows = logits.rows();
    const Tensor seen = put_ids(want.seen).as(kI32, {rows, ceil_div(vocab, 32)});
    const op::Sample sample{sampling,
                            put(logits, kF32).tensor,
                            sampling.repetition_penalty == 1 ? Tensor() : seen,
                            put(want.uniforms, kF32).tensor,
                            blank({rows, vocab}, kF32),
                            blank(rows, kI32)};
    run(sample);
    EXPECT_TRUE(near(sample.odds, want.odds));
    EXPECT_EQ(ids_in(sample.ids, *queue_), want.ids);
  };

  Matrix logits = random({3, 80}, 2), ties = logits;
  for (double& logit : ties.values) logit = std::round(logit) - 4;  // All are below zero.
  for (int64_t row = 0; row < 3; ++row) logits(row, 77) = logits(row, 79) = NAN;  // Alignment.
  for (const Sampling& sampling : {Sampling{.temperature = 0},
                                   {.temperature = 1e-300},
                                   {.temperature = 1.7},
                                   {.top_k = 1},
                                   {.top_k = 50},
                                   {.top_k = 500},
                                   {.top_p = 0},
                                   {.top_p = 0.37},
                                   {.repetition_penalty = 0.6, .temperature = 0},
                                   {1.3, 0.9, 20, 0.83}}) {
    check(logits, 77, sampling);
    check(ties, 80, sampling);
  }
  check(logits, 1, {1.3, 0.9, 20, 0.83});
  if (type() == kBF16) check(random({2, 50'304}, 3), 50'257, {1.1, 0.8, 900, 0.9});
}

TEST_P(Conformance, SampleMarksRowsThatAreNotFiniteAndDrawsNoTokenThatIsRuledOut) {
  Matrix logits(Shape(5, 40), -1), uniforms(5, 0x1p-24);
  logits(0, 39) = NAN;
  logits(1, 0) = INFINITY;
  logits(2, 17) = -INFINITY;
  for (const int64_t row : {3, 4}) logits(row, 9) = logits(row, 30) = 0.1;
  uniforms(4) = 1 - 0x1p-24;
  const op::Sample sample{.sampling = {.top_k = 2},
                          .logits = put(logits, kF32).tensor,
                          .uniforms = put(uniforms, kF32).tensor,
                          .odds = blank(logits.shape, kF32),
                          .ids = blank(5, kI32)};
  run(sample);
  EXPECT_EQ(ids_in(sample.ids, *queue_), (std::vector<int32_t>{-1, -1, -1, 9, 30}));
}

TEST_P(Conformance, SampleAddsItsBiasAfterThePenalty) {
  Matrix logits(Shape(2, 48), 0), bias(Shape(2, 40), 0);
  logits(0, 3) = logits(1, 3) = 4;  // The penalty leaves 2.
  logits(0, 20) = logits(1, 20) = 3.5;
  bias(0, 3) = 2;
  bias(1, 3) = 1;
  const op::Sample sample{.sampling = {.repetition_penalty = 2, .temperature = 0},
                          .logits = put(logits, kF32).tensor,
                          .seen = put_ids({1 << 3, 0, 1 << 3, 0}).as(kI32, {2, 2}),
                          .uniforms = put(Matrix(2, 0.5), kF32).tensor,
                          .odds = blank(bias.shape, kF32),
                          .ids = blank(2, kI32),
                          .bias = put(bias, kF32).tensor};
  run(sample);
  EXPECT_EQ(ids_in(sample.ids, *queue_), (std::vector<int32_t>{3, 20}));
}

TEST_P(Conformance, LogProbabilities) {
  for (const auto& [vocab, k] : {std::pair<int64_t, int64_t>(77, 1), {1500, 20}, {5, 5}}) {
    Matrix logits = random({3, vocab + 3}, 3), values(Shape(3, 1 + k));
    for (int64_t id = 0; id < vocab; ++id) logits(1, id) = std::round(logits(1, id));  // Ties.
    std::vector<int32_t> ids, top_ids;
    for (int64_t row = 0; row < 3; ++row) {
      logits(row, vocab) = NAN;
      double total = 0;
      for (int64_t id = 0; id < vocab; ++id) total += std::exp(logits(row, id));
      std::vector<int32_t> order(vocab);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(), [&](int id) { return logits(row, id); });
      top_ids.insert(top_ids.end(), order.begin(), order.begin() + k);
      order.insert(order.begin(), ids.emplace_back(row * (vocab - 1) / 2));
      for (int64_t i = 0; i <= k; ++i) values(row, i) = logits(row, order[i]) - std::log(total);
    }
    const op::LogProbabilities op{put(logits, kF32).tensor, vocab, put_ids(ids),
                                  blank(values.shape, kF32), blank({3, k}, kI32)};
    run(op);
    EXPECT_TRUE(near(op.values, values));
    EXPECT_EQ(ids_in(op.top_ids, *queue_), top_ids);
  }
}

TEST_P(Conformance, LogProbabilitiesMarksRowsThatAreNotFinite) {
  Matrix logits(Shape(4, 40), -1);
  logits(0, 39) = NAN;
  logits(1, 0) = INFINITY;
  logits(2, 17) = -INFINITY;
  const op::LogProbabilities op{put(logits, kF32).tensor, 40, put_ids({1, 1, 1, -1}),
                                blank({4, 3}, kF32), blank({4, 2}, kI32)};
  run(op);
  EXPECT_THAT(get(op.values).values, testing::Each(testing::IsNan()));
  EXPECT_THAT(ids_in(op.top_ids, *queue_), testing::Each(0));
}

}  // namespace
}  // namespace megalith
