// Conformance of a mixture of experts' operations.
#include <algorithm>
#include <numeric>

#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using Ids = std::vector<int32_t>;

Ids choices_of(const Matrix& logits, int64_t k) {
  Ids chosen;
  for (int64_t t = 0; t < logits.rows(); ++t) {
    Ids order(logits.columns());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int32_t e) { return logits(t, e); });
    chosen.insert(chosen.end(), order.begin(), order.begin() + k);
  }
  return chosen;
}

struct Routed {
  Matrix weights, balance;  // The latter has each token's share of the balance loss.
  double z_loss = 0;
};
Routed routed(Scoring scoring, const Matrix& logits, const Ids& chosen, const Matrix& counts,
              const Matrix& token_weights) {
  const int64_t tokens = logits.rows(), experts = logits.columns(), k = std::ssize(chosen) / tokens;
  Routed result{Matrix(Shape(tokens, k)), Matrix(tokens)};
  for (int64_t t = 0; t < tokens; ++t) {
    const auto score = [&](int64_t e) {
      return scoring.is_sigmoid ? 1 / (1 + std::exp(-logits(t, e))) : std::exp(logits(t, e));
    };
    const int64_t group = t / (tokens / counts.rows());
    double all = 0, some = 0, exponentials = 0, counted = 0, expected = 0;
    for (int64_t e = 0; e < experts; ++e) {
      all += score(e);
      exponentials += std::exp(logits(t, e));
      counted += counts(group, e);
      expected += counts(group, e) * score(e);
    }
    for (int64_t j = 0; j < k; ++j) some += score(chosen[t * k + j]);
    const double divisor = scoring.normalises ? some : scoring.is_sigmoid ? 1 : all;
    for (int64_t j = 0; j < k; ++j) result.weights(t, j) = score(chosen[t * k + j]) / divisor;
    if (counted > 0)
      result.balance(t) = token_weights(t) * double(experts) * expected / all / counted;
    result.z_loss += token_weights(t) * std::pow(std::log(exponentials), 2);
  }
  return result;
}

// The gradient is compared with central differences of the definition.
TEST_P(Conformance, RoutingAndItsGradient) {
  constexpr int64_t kTokens = 39, kGroups = 3, kExperts = 7, kTop = 3;
  Matrix token_weights(kTokens), counts(Shape(kGroups, kExperts));
  for (int64_t t = 0; t < 2 * kTokens / kGroups; ++t) token_weights(t) = double(t % 3) / 4;
  Matrix drawn = random({kTokens, kExperts}, 2, kF32);
  std::fill_n(drawn.values.begin(), kExperts + 3, 1.5);  // Ties.
  const Operand logits = put(drawn, kF32), d_weights = random({kTokens, kTop}, 1, kF32);
  const Ids chosen = choices_of(logits, kTop);
  for (int64_t i = 0; i < kTokens * kTop; ++i)
    counts(i / kTop / (kTokens / kGroups), chosen[i]) += token_weights(i / kTop);

  for (const Scoring scoring :
       {Scoring{false, true}, {false, false}, {true, true}, {true, false}}) {
    const op::Route route{scoring, logits.tensor, blank_ids({kTokens, kTop}),
                          blank({kTokens, kTop}, kF32)};
    const op::CountChoices count{route.chosen, put(token_weights, kF32).tensor,
                                 blank(counts.shape, kF32)};
    const op::RouteBackward back{route,
                                 d_weights.tensor,
                                 blank(logits.shape, kF32),
                                 count.counts,
                                 count.token_weights,
                                 put(Matrix(1, 2), kF32).tensor,
                                 blank(kTokens, kF32),
                                 0.5,
                                 0.125};
    run(route);
    run(count);
    run(back);
    const Routed want = routed(scoring, logits, chosen, counts, token_weights);
    EXPECT_EQ(get_ids(route.chosen), chosen);
    EXPECT_TRUE(near(route.weights, want.weights));
    EXPECT_TRUE(near(count.counts, counts));
    EXPECT_TRUE(near(back.balance_losses, want.balance));

    Matrix gradient(logits.shape), moved = logits;
    for (size_t i = 0; i < moved.values.size(); ++i) {
      constexpr double kStep = 1e-5;
      for (const double sign : {1, -1}) {
        moved.values[i] = logits.values[i] + sign * kStep;
        const Routed at = routed(scoring, moved, chosen, counts, token_weights);
        const double balance = std::reduce(at.balance.values.begin(), at.balance.values.end());
        gradient.values[i] +=
            sign / (2 * kStep) *
            std::inner_product(at.weights.values.begin(), at.weights.values.end(),
                               d_weights.values.begin(), 2 * (0.5 * balance + 0.125 * at.z_loss));
      }
      moved.values[i] = logits.values[i];
    }
    EXPECT_TRUE(near(back.d_logits, gradient));
  }
}

TEST_P(Conformance, LogitsThatAreNotNumbersStillChooseDistinctExperts) {
  const op::Route route{{}, blank({1, 5}, kF32), blank_ids({1, 3}), blank({1, 3}, kF32)};
  run(route);
  EXPECT_EQ(get_ids(route.chosen), Ids({0, 1, 2}));
  EXPECT_TRUE(std::isnan(get(route.weights)(0)));
}

TEST_P(Conformance, RowsGoToTheirExpertsAndBack) {
  constexpr int64_t kTokens = 45, kTop = 3, kChoices = kTokens * kTop, kExperts = 9;
  const Shape shape(kTokens, kTop);
  Ids chosen = random_ids(kChoices, kExperts - 1), order(kChoices);  // The last expert has no row.
  std::ranges::replace(chosen, 2, 3);                                // Nor has this one.
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t i) { return chosen[i]; });
  Ids offsets(kExperts + 1), rows(kChoices), tokens(kChoices);
  for (int32_t row = 0; row < kChoices; ++row) {
    rows[order[row]] = row;
    tokens[row] = int32_t(order[row] / kTop);
    for (int64_t e = chosen[order[row]] + 1; e <= kExperts; ++e) ++offsets[e];
  }
  const op::SortByExpert sort{put_ids(chosen).as(kI32, shape), blank_ids(kExperts + 1),
                              blank_ids(shape), blank_ids(kChoices)};
  run(sort);
  ASSERT_EQ(get_ids(sort.offsets), offsets);
  ASSERT_EQ(get_ids(sort.rows), rows);
  ASSERT_EQ(get_ids(sort.tokens), tokens);

  for (const int64_t width : {5, 264}) {
    const Operand x = random({kChoices, width}), other = random({kChoices, width}, 0.1);
    const Operand weights = random(shape, 1, kF32), sums = random({kTokens, width});
    Matrix scaled(x.shape), dots(shape), summed = sums;
    for (int64_t i = 0; i < kChoices; ++i) {
      const int64_t row = rows[i];
      for (int64_t j = 0; j < width; ++j) {
        scaled(row, j) = weights.values[i] * x(row, j);
        dots.values[i] += x(row, j) * other(row, j);
        summed(i / kTop, j) += x(row, j);
      }
    }
    const Tensor out = blank(x.shape), products = blank(shape, kF32);
    run(op::ScaleRows{x.tensor, weights.tensor, sort.rows, out});
    run(op::DotRows{x.tensor, other.tensor, sort.rows, products});
    run(op::SumRows{x.tensor, sort.rows, sums.tensor, /*accumulate=*/true});
    EXPECT_TRUE(near(out, scaled));
    EXPECT_TRUE(near(products, dots));
    EXPECT_TRUE(near(sums.tensor, summed));
  }
}

TEST_P(Conformance, GroupedMatMul) {
  using Form = op::GroupedMatMul::Form;
  const Ids offsets{0, 0, 31, 32, 32, 40};
  constexpr int64_t kExperts = 5, kRows = 40, kIn = 11, kOut = 19;
  const Operand x = random({kRows, kIn}), dy = random({kRows, kOut}, 0.2);
  const Operand weights = random({kExperts * kOut, kIn}, 0.3);
  const Operand gradient = random(weights.shape, 1, kF32);
  Matrix y(dy.shape), dx(x.shape), d_weights = gradient;
  for (int64_t e = 0; e < kExperts; ++e) {
    for (int64_t row = offsets[e]; row < offsets[e + 1]; ++row) {
      for (int64_t out = 0; out < kOut; ++out) {
        for (int64_t in = 0; in < kIn; ++in) {
          y(row, out) += x(row, in) * weights(e * kOut + out, in);
          dx(row, in) += dy(row, out) * weights(e * kOut + out, in);
          d_weights(e * kOut + out, in) += dy(row, out) * x(row, in);
        }
      }
    }
  }
  const Tensor starts = put_ids(offsets), our_y = blank(y.shape), our_dx = blank(dx.shape);
  run(op::GroupedMatMul{Form::kOutput, x.tensor, weights.tensor, our_y, starts});
  run(op::GroupedMatMul{Form::kInputGradient, dy.tensor, weights.tensor, our_dx, starts});
  run(op::GroupedMatMul{Form::kWeightGradient, dy.tensor, x.tensor, gradient.tensor, starts});
  EXPECT_TRUE(near(our_y, y));
  EXPECT_TRUE(near(our_dx, dx));
  EXPECT_TRUE(near(gradient.tensor, d_weights));
}

}  // namespace
}  // namespace megalith
