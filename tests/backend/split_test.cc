// An operation on one part of a split tensor gives that part of the unsplit result.
#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

TEST_P(Conformance, ATileOfNormalsIsPartOfTheWhole) {
  const RandomKey key{5, 6, 7};
  const Tensor whole = blank({9, 150}, kF32);
  run(op::FillNormal{whole, 0.5F, key});
  const Matrix last_rows = get(whole.slice(4, 5));
  for (const int64_t first : {0, 1, 2, 3, 4, 71}) {
    for (const int64_t width : {1, 8, 64, 79}) {
      const Tensor tile = blank({5, width}, kF32);
      run(op::FillNormal{tile, 0.5F, key, 4, first});
      EXPECT_EQ(get(tile).values, columns_of(last_rows, first, width).values) << first;
    }
  }
}

TEST_P(Conformance, PartsOfATableGatherAndScatterAsTheWhole) {
  for (const Shape shape : {Shape(45, 37), Shape(300, 136)}) {
    const Tensor ids = put_ids(random_ids(shape.rows(), 11));
    const Operand table = random({11, shape.columns()}), rows = random(shape);
    const Operand sums = random(table.shape, 1, kF32), split_sums = put(sums, kF32);
    const Tensor whole = blank(shape), accumulated = blank(shape);
    run(op::Embedding{table.tensor, ids, whole});
    run(op::ScatterAdd{rows.tensor, ids, sums.tensor});

    Matrix added(shape);
    for (const int index : {0, 1, 2}) {
      const Partition part{index, 3};
      const Tensor out = blank(shape);
      run(op::Embedding{table.tensor.part(part), ids, out, /*accumulate=*/false, part.first(11)});
      run(op::Embedding{table.tensor.part(part), ids, accumulated, index > 0, part.first(11)});
      run(op::ScatterAdd{rows.tensor, ids, split_sums.tensor.part(part), part.first(11)});
      added = added + get(out);
    }
    EXPECT_EQ(added.values, get(whole).values);
    EXPECT_EQ(get(accumulated).values, get(whole).values);
    EXPECT_TRUE(near(split_sums.tensor, get(sums.tensor), 1e-5));
  }
}

TEST_P(Conformance, PartsOfAVocabularyGiveTheWholeLoss) {
  constexpr int kTokens = 7, kParts = 3;
  // The second case ends inside a part, and its last part is all alignment.
  for (const auto& [vocab, width] : {std::pair(111, 37), {101, 64}, {27001, 9024}}) {
    const Operand logits = random({kTokens, kParts * width}, 5), weights = random(kTokens, 1, kF32);
    std::vector<int32_t> labels = random_ids(kTokens, vocab);
    std::ranges::copy(std::array{0, width - 1, width, vocab - 1}, labels.begin());
    const LossResult want = cross_entropy(logits, vocab, labels, weights, 8);

    const Tensor summaries = blank({kParts * kTokens, op::kSummaryWidth}, kF32);
    std::vector<op::CrossEntropy> parts;
    for (int index = 0; index < kParts; ++index) {
      const int first = index * width;
      const op::CrossEntropy& part = parts.emplace_back(
          op::CrossEntropy{.logits = put(columns_of(logits, first, width)).tensor,
                           .vocab = std::clamp(vocab - first, 0, width),
                           .labels = put_ids(labels),
                           .weights = weights.tensor,
                           .losses = blank(kTokens, kF32),
                           .loss_scale = put(Matrix(1, 8), kF32).tensor,
                           .first_id = first,
                           .summaries = summaries});
      run(op::LogitSummary{part.logits, part.vocab, part.labels, first,
                           summaries.part({index, kParts})});
    }
    for (const op::CrossEntropy& part : parts) {
      run(part);
      EXPECT_TRUE(near(part.losses, want.losses));
      EXPECT_EQ(get(part.losses).values, get(parts[0].losses).values);
      // A log-sum-exp near 15 is stored to 5e-7, and the scale of 8 · weight multiplies that.
      EXPECT_TRUE(near(part.logits, columns_of(want.d_logits, part.first_id, width), 1e-5));
    }
  }
}

TEST_P(Conformance, ATokenIsCorrectIfNoLogitOfAnyPartIsAboveItsLabels) {
  constexpr int kTokens = 4, kWidth = 40, kVocab = 70;
  Matrix values(Shape(kTokens, 3 * kWidth), -3);
  const int largest[kTokens] = {5, 5, 60, 60};
  for (int t = 0; t < kTokens; ++t) values(t, largest[t]) = -1, values(t, kVocab + 1) = 9;
  const Tensor labels = put_ids({5, 60, 60, 61}), weights = put(Matrix(kTokens, 0.25), kF32).tensor;
  const auto correct_of = [&](Tensor logits, int vocab, int first, ConstTensor summaries) {
    const Tensor correct = blank(kTokens, kF32);
    run(op::CrossEntropy{
        logits, vocab, labels, weights, blank(kTokens, kF32), {}, first, summaries, 0, correct});
    return get(correct).values;
  };
  const std::vector<double> expected{0.25, 0, 0.25, 0};
  EXPECT_EQ(correct_of(put(values).tensor, kVocab, 0, {}), expected);

  const Tensor summaries = blank({3 * kTokens, op::kSummaryWidth}, kF32);
  for (int index = 0; index < 3; ++index) {
    const int first = index * kWidth;
    run(op::LogitSummary{put(columns_of(values, first, kWidth)).tensor,
                         std::clamp(kVocab - first, 0, kWidth), labels, first,
                         summaries.part({index, 3})});
  }
  EXPECT_EQ(correct_of(put(columns_of(values, 0, kWidth)).tensor, kWidth, 0, summaries), expected);
}

TEST_P(Conformance, ABadLogitInOnePartReachesEveryLoss) {
  for (const double bad : {NAN, INFINITY}) {
    Matrix spoilt(Shape(1, 40));
    spoilt(0, 17) = bad;
    const Tensor sound = random({1, 40}).tensor, label = put_ids({3}), losses = blank(1, kF32);
    const Tensor summaries = blank({2, op::kSummaryWidth}, kF32);
    run(op::LogitSummary{sound, 40, label, 0, summaries.slice(0, 1)});
    run(op::LogitSummary{put(spoilt).tensor, 40, label, 40, summaries.slice(1, 1)});
    run(op::Fill{losses});
    run(op::CrossEntropy{
        sound, 40, label, put(Matrix(1, 1), kF32).tensor, losses, {}, 0, summaries});
    EXPECT_FALSE(std::isfinite(get(losses)(0)));
  }
}

// A library that draws its own masks cannot match the unsplit ones. It must still not repeat one.
TEST_P(Conformance, PartsOfTheHeadsDropDifferentKeys) {
  const Heads heads{1, 1, 64};
  const Tensor qkv = random({32, heads.qkv_width()}).tensor;
  const auto out_from = [&](int64_t first_head) {
    const Tensor out = blank({32, heads.query_width()});
    run(op::Attention{
        heads, {32}, {0.3F, {1, 2, 3}, 0, first_head}, qkv, out, blank({1, 32}, kF32)});
    return get(out).values;
  };
  EXPECT_EQ(out_from(1), out_from(1));
  EXPECT_NE(out_from(1), out_from(0));
}

}  // namespace
}  // namespace megalith
