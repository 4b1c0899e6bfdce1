// Conformance of a mixture of experts' operations.
#include <algorithm>
#include <numeric>

#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using Ids = std::vector<int32_t>;

// A router's settings and its optional vectors, in double precision.
struct RouterCase {
  Scoring scoring;
  Matrix choice_bias, factors;

  double score(double logit) const {
    return scoring.is_sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit);
  }
};

Ids best_of(const std::vector<double>& keys, int64_t count) {
  Ids order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t e) { return keys[e]; });
  return {order.begin(), order.begin() + count};
}

Ids choices_of(const RouterCase& router, const Matrix& logits, int64_t k) {
  const Scoring& scoring = router.scoring;
  Ids chosen;
  for (int64_t t = 0; t < logits.rows(); ++t) {
    std::vector<double> keys(logits.columns()), sums(scoring.groups);
    for (int64_t e = 0; e < logits.columns(); ++e)
      keys[e] = router.score(logits(t, e)) + router.choice_bias(e);
    if (scoring.groups > 0) {
      const int64_t size = logits.columns() / scoring.groups;
      for (int64_t group = 0; group < scoring.groups; ++group) {
        const std::vector own(keys.begin() + group * size, keys.begin() + (group + 1) * size);
        for (const int32_t e : best_of(own, scoring.group_best)) sums[group] += own[e];
      }
      const Ids open = best_of(sums, scoring.top_groups);
      for (int64_t e = 0; e < logits.columns(); ++e) {
        if (std::ranges::count(open, e / size) == 0) keys[e] = -INFINITY;
      }
    }
    std::ranges::copy(best_of(keys, k), std::back_inserter(chosen));
  }
  return chosen;
}

struct Routed {
  Matrix weights, balance;  // The latter has each token's share of the balance loss.
  double z_loss = 0;
};
Routed routed(const RouterCase& router, const Matrix& logits, const Ids& chosen, op::TokenRuns runs,
              const Matrix& counts, const Matrix& token_weights) {
  const int64_t tokens = logits.rows(), experts = logits.columns(), k = std::ssize(chosen) / tokens;
  const Scoring& scoring = router.scoring;
  Routed result{Matrix(Shape(tokens, k)), Matrix(tokens)};
  for (int64_t t = 0; t < tokens; ++t) {
    const auto score = [&](int64_t e) { return router.score(logits(t, e)); };
    double all = 0, some = 0, exponentials = 0, counted = 0, expected = 0;
    for (int64_t e = 0; e < experts; ++e) {
      all += score(e);
      exponentials += std::exp(logits(t, e));
      counted += counts(runs.of(t), e);
      expected += counts(runs.of(t), e) * score(e);
    }
    for (int64_t j = 0; j < k; ++j) some += score(chosen[t * k + j]);
    const double divisor = scoring.normalises ? some : scoring.is_sigmoid ? 1 : all;
    for (int64_t j = 0; j < k; ++j) {
      const int32_t e = chosen[t * k + j];
      result.weights(t, j) = score(e) / divisor * scoring.factor * router.factors(e);
    }
    if (counted > 0)
      result.balance(t) = token_weights(t) * double(experts) * expected / all / counted;
    result.z_loss += token_weights(t) * std::pow(std::log(exponentials), 2);
  }
  return result;
}

// The gradient of f, by central differences.
Matrix gradient_of(Matrix x, const std::function<double(const Matrix&)>& f) {
  constexpr double kStep = 1e-5;
  Matrix gradient(x.shape);
  for (size_t i = 0; i < x.values.size(); ++i) {
    const double value = x.values[i];
    for (const double sign : {1, -1}) {
      x.values[i] = value + sign * kStep;
      gradient.values[i] += sign / (2 * kStep) * f(x);
    }
    x.values[i] = value;
  }
  return gradient;
}

double dot(const Matrix& a, const Matrix& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

TEST_P(Conformance, RoutingAndItsGradient) {
  if (type() != kF32) return;  // A router has no other type.
  constexpr int64_t kTokens = 30, kRuns = 4, kExperts = 12, kTop = 3;
  constexpr op::TokenRuns kRunsOfNine{9, 4};
  Matrix token_weights(kTokens);
  for (int64_t t = 0; t < 22; ++t) token_weights(t) = double(t % 3) / 4;
  Matrix drawn = random({kTokens, kExperts}, 2);
  std::fill_n(drawn.values.begin(), kExperts + 3, 1.5);  // Ties.
  const Operand d_weights = random({kTokens, kTop}), logit_bias = random(kExperts);
  const Operand choice_bias = random(kExperts, 0.2), factors = random(kExperts);

  for (const auto& [scoring, has_vectors] : {std::pair(Scoring{false, true}, false),
                                             {{false, false}, false},
                                             {{true, true}, false},
                                             {{true, false}, false},
                                             {{false, true, 0.5}, true},
                                             {{true, true, 2.5, 4, 2, 2}, true},
                                             {{true, false, 1, 3, 1, 3}, false}}) {
    const bool is_swayed = has_vectors && scoring.is_sigmoid;
    const RouterCase router{scoring, is_swayed ? Matrix(choice_bias) : Matrix(kExperts),
                            has_vectors ? Matrix(factors) : Matrix(kExperts, 1)};
    const Matrix logits = has_vectors ? reference::rounded(drawn + logit_bias, kF32) : drawn;
    const Ids chosen = choices_of(router, logits, kTop);
    Matrix counts(Shape(kRuns, kExperts));
    for (int64_t i = 0; i < kTokens * kTop; ++i)
      counts(kRunsOfNine.of(i / kTop), chosen[i]) += token_weights(i / kTop) != 0;

    const op::Route route{scoring,
                          put(drawn).tensor,
                          blank_ids({kTokens, kTop}),
                          blank({kTokens, kTop}),
                          has_vectors ? logit_bias.tensor : Tensor(),
                          is_swayed ? choice_bias.tensor : Tensor(),
                          has_vectors ? factors.tensor : Tensor()};
    const op::CountChoices loads{route.chosen, put(token_weights).tensor, kRunsOfNine,
                                 blank(counts.shape)};
    const op::RouteBackward back{
        route, d_weights.tensor,         blank(logits.shape), blank(logits.shape),
        loads, put(Matrix(1, 2)).tensor, blank(kTokens),      0.5,
        0.125};
    run(route);
    run(loads);
    run(back);
    const Routed want = routed(router, logits, chosen, kRunsOfNine, counts, token_weights);
    EXPECT_EQ(get_ids(route.chosen), chosen);
    EXPECT_TRUE(near(route.weights, want.weights));
    EXPECT_TRUE(near(loads.counts, counts));
    EXPECT_TRUE(near(back.balance_losses, want.balance));

    const auto loss = [&](const RouterCase& of, const Matrix& moved) {
      const Routed at = routed(of, moved, chosen, kRunsOfNine, counts, token_weights);
      return dot(at.weights, d_weights) +
             2 * (0.5 * dot(at.balance, Matrix(kTokens, 1)) + 0.125 * at.z_loss);
    };
    EXPECT_TRUE(near(back.d_logits, gradient_of(logits, std::bind_front(loss, router))));
    const Matrix d_factors = gradient_of(router.factors, [&](const Matrix& moved) {
      return loss({router.scoring, router.choice_bias, moved}, logits);
    });
    EXPECT_TRUE(near(put(reference::column_sums(get(back.d_factors))).tensor, d_factors));
  }
}

TEST_P(Conformance, LogitsThatAreNotNumbersStillChooseDistinctExperts) {
  for (const Scoring scoring : {Scoring(), {true, true, 1, 3, 2, 2}}) {
    const op::Route route{scoring, blank({1, 6}, kF32), blank_ids({1, 3}), blank({1, 3}, kF32)};
    run(route);
    EXPECT_EQ(get_ids(route.chosen), Ids({0, 1, 2}));
    EXPECT_TRUE(std::isnan(get(route.weights)(0)));
  }
}

TEST_P(Conformance, ScaleRows) {
  for (const int64_t width : {5, 264}) {
    const Operand x = random({7, width}), weights = random({7, 1}, 1, kF32);
    Matrix scaled = x;
    for (int64_t i = 0; i < x.shape.size(); ++i) scaled.values[i] *= weights(i / width);
    run(op::ScaleRows{x.tensor, weights.tensor, x.tensor});
    EXPECT_TRUE(near(x.tensor, scaled));
  }
}

// Each test runs on all the experts, on a share of them, and on both with padding.
class SortedRows : public Conformance {
 protected:
  static constexpr int64_t kTokens = 21, kTop = 3, kExperts = 9;
  static inline const Shape kChoices{kTokens, kTop};

  struct Sorted {
    op::SortByExpert order;
    Ids offsets, rows, choices, experts;  // The last is the expert of each row in use.
  };

  // Experts 4 and 8 get no token.
  Sorted sort(Partition share, int64_t multiple) {
    Ids chosen, open{0, 1, 2, 3, 5, 6, 7};
    std::mt19937 generator(1);
    for (int64_t t = 0; t < kTokens; ++t) {
      std::ranges::shuffle(open, generator);
      chosen.insert(chosen.end(), open.begin(), open.begin() + kTop);
    }
    Sorted s{.order = {put_ids(chosen).as(kI32, kChoices),
                       blank_ids(share.size(kExperts) + 1),
                       blank_ids(kChoices),
                       {},
                       share,
                       multiple},
             .offsets = {0},
             .rows = Ids(chosen.size(), -1)};
    s.order.choices = put_ids(Ids(s.order.most_rows(), 7));
    for (int32_t own = 0; own < share.size(kExperts); ++own) {
      for (int32_t i = 0; i < std::ssize(chosen); ++i) {
        if (chosen[i] != share.first(kExperts) + own) continue;
        s.rows[i] = int32_t(s.choices.size());
        s.choices.push_back(i);
      }
      s.choices.resize(
          own == kExperts - 1 ? s.order.most_rows() : round_up(std::ssize(s.choices), multiple),
          -1);
      s.offsets.push_back(int32_t(s.choices.size()));
      s.experts.resize(s.choices.size(), own);
    }
    s.choices.resize(s.order.most_rows(), -1);
    run(s.order);
    return s;
  }

  std::vector<Sorted> sorts() {
    return {sort({}, 1), sort({1, 3}, 1), sort({}, 4), sort({2, 3}, 4)};
  }
};

INSTANTIATE_TEST_SUITE_P(Every, SortedRows,
                         testing::Combine(testing::ValuesIn(subjects()),
                                          testing::Values(kF32, kBF16, kF16)),
                         Conformance::name_of_case);

TEST_P(SortedRows, GoToTheirExpertsAndBack) {
  for (const auto& [order, offsets, rows, choices, experts] : sorts()) {
    ASSERT_EQ(get_ids(order.offsets), offsets);
    ASSERT_EQ(get_ids(order.rows), rows);
    ASSERT_EQ(get_ids(order.choices), choices);
    for (const int64_t width : {5, 264}) {
      const Operand x = random({kTokens, width}), sorted = random({order.most_rows(), width});
      Matrix spread = sorted, summed = x;
      for (int64_t row = 0; row < offsets.back(); ++row) {
        for (int64_t j = 0; j < width; ++j) {
          spread(row, j) = choices[row] < 0 ? 0 : x(choices[row] / kTop, j);
          if (choices[row] >= 0) summed(choices[row] / kTop, j) += sorted(row, j);
        }
      }
      const Tensor sums = put(x).tensor;
      run(op::SumRows{sorted.tensor, order.rows, sums, /*accumulate=*/true});
      run(op::SpreadRows{order, x.tensor, sorted.tensor});
      EXPECT_TRUE(near(sums, summed));
      EXPECT_TRUE(near(sorted.tensor, spread));
    }
  }
}

reference::ActivationResult clamped_swiglu(ClampedSwiglu clamp, const Matrix& x, const Matrix& dy) {
  const auto f = [&](double gate, double up) {
    gate = std::min<double>(gate, clamp.limit);
    return gate / (1 + std::exp(-clamp.alpha * gate)) *
           (std::clamp<double>(up, -clamp.limit, clamp.limit) + 1);
  };
  constexpr double kStep = 1e-7;
  const int64_t width = dy.columns();
  reference::ActivationResult result{Matrix(dy.shape), Matrix(x.shape)};
  for (int64_t i = 0; i < dy.rows(); ++i) {
    for (int64_t j = 0; j < width; ++j) {
      const double gate = x(i, j), up = x(i, width + j);
      result.y(i, j) = f(gate, up);
      result.dx(i, j) = dy(i, j) * (f(gate + kStep, up) - f(gate - kStep, up)) / (2 * kStep);
      result.dx(i, width + j) =
          dy(i, j) * (f(gate, up + kStep) - f(gate, up - kStep)) / (2 * kStep);
    }
  }
  return result;
}

TEST_P(SortedRows, Activation) {
  using enum ActivationKind;
  for (const Sorted& s : {sort({}, 1), sort({1, 3}, 4)}) {
    for (const auto& [kind, clamp, width] : {std::tuple(kSwiglu, ClampedSwiglu(), 264),
                                             {kSwiglu, {1.1F, 1.702F}, 13},
                                             {kGeglu, {}, 8},
                                             {kGeluErf, {}, 5}}) {
      const Operand x = random({s.order.most_rows(), (is_gated(kind) ? 2 : 1) * width});
      const Operand y = random({x.rows(), width}), dy = random(y.shape, 0.2), dx = random(x.shape);
      const Operand weights = random(kChoices, 1, kF32), d_weights = random(kChoices, 1, kF32);
      const reference::ActivationResult plain =
          clamp ? clamped_swiglu(clamp, x, dy) : reference::activation(kind, x, dy);
      Matrix want_y = y, want_again = dy, want_dx = dx, want_d_weights = d_weights;
      for (int64_t row = 0; row < s.offsets.back(); ++row) {
        const int32_t choice = s.choices[row];
        const double weight = choice < 0 ? 0 : weights.values[choice];
        for (int64_t j = 0; j < x.columns(); ++j) want_dx(row, j) = weight * plain.dx(row, j);
        for (int64_t j = 0; j < width; ++j) {
          want_y(row, j) = want_again(row, j) = weight * plain.y(row, j);
          if (choice >= 0) want_d_weights.values[choice] += plain.y(row, j) * dy(row, j);
        }
      }
      op::ExpertActivation forward{s.order, kind, clamp, x.tensor, weights.tensor, y.tensor};
      run(forward);
      forward.y = dy.tensor;
      run(op::ExpertActivationBackward{forward, dy.tensor, dx.tensor, d_weights.tensor});
      EXPECT_TRUE(near(y.tensor, want_y));
      EXPECT_TRUE(near(dy.tensor, want_again));
      EXPECT_TRUE(near(dx.tensor, want_dx));
      EXPECT_TRUE(near(d_weights.tensor, want_d_weights));
    }
  }
}

TEST_P(SortedRows, Bias) {
  constexpr int64_t kWidth = 11;
  for (const Sorted& s : sorts()) {
    const Operand x = random({s.order.most_rows(), kWidth}),
                  bias = random(s.order.experts() * kWidth);
    const Operand weights = random(kChoices, 1, kF32), d_weights = random(kChoices, 1, kF32),
                  d_bias = random(bias.shape, 1, kF32);
    Matrix sum = x, want_d_bias = d_bias, want_d_weights = d_weights;
    for (int64_t row = 0; row < s.offsets.back(); ++row) {
      for (int64_t j = 0; j < kWidth && s.choices[row] >= 0; ++j) {
        const int64_t at = s.experts[row] * kWidth + j;
        sum(row, j) += weights.values[s.choices[row]] * bias(at);
        want_d_bias(at) += weights.values[s.choices[row]] * x(row, j);
        want_d_weights.values[s.choices[row]] += bias(at) * x(row, j);
      }
    }
    const op::ExpertBias forward{s.order, x.tensor, bias.tensor, weights.tensor};
    run(op::ExpertBiasBackward{forward, d_bias.tensor, d_weights.tensor});
    run(forward);
    EXPECT_TRUE(near(x.tensor, sum));
    EXPECT_TRUE(near(d_bias.tensor, want_d_bias));
    EXPECT_TRUE(near(d_weights.tensor, want_d_weights));
  }
}

TEST_P(SortedRows, GroupedMatMul) {
  using Form = op::GroupedMatMul::Form;
  for (const Sorted& s : sorts()) {
    for (const auto& [ins, outs] : {std::pair(11, 19), {16, 8}}) {  // cuDNN takes the second.
      const Operand x = random({s.order.most_rows(), ins}), dy = random({x.rows(), outs}, 0.2);
      const Operand weights = random({s.order.experts() * outs, ins}, 0.3);
      const Operand y = random(dy.shape), dx = random(x.shape),
                    gradient = random(weights.shape, 1, kF32);
      Matrix want_y = y, want_dx = dx, d_weights = gradient;
      std::fill_n(want_y.values.begin(), s.offsets.back() * outs, 0);
      std::fill_n(want_dx.values.begin(), s.offsets.back() * ins, 0);
      for (int64_t row = 0; row < s.offsets.back(); ++row) {
        for (int64_t out = 0, first = int64_t{s.experts[row]} * outs; out < outs; ++out) {
          for (int64_t in = 0; in < ins; ++in) {
            want_y(row, out) += x(row, in) * weights(first + out, in);
            want_dx(row, in) += dy(row, out) * weights(first + out, in);
            d_weights(first + out, in) += dy(row, out) * x(row, in);
          }
        }
      }
      run(op::GroupedMatMul{s.order, Form::kOutput, x.tensor, weights.tensor, y.tensor});
      run(op::GroupedMatMul{s.order, Form::kInputGradient, dy.tensor, weights.tensor, dx.tensor});
      run(op::GroupedMatMul{s.order, Form::kWeightGradient, dy.tensor, x.tensor, gradient.tensor});
      EXPECT_TRUE(near(y.tensor, want_y));
      EXPECT_TRUE(near(dx.tensor, want_dx));
      EXPECT_TRUE(near(gradient.tensor, d_weights));

      const Operand sums = random(dy.shape);
      run(op::GroupedMatMul{s.order, Form::kOutput, x.tensor, weights.tensor, sums.tensor,
                            /*accumulate=*/true, /*scale=*/0.5});
      for (int64_t i = 0; i < sums.shape.size(); ++i)
        want_y.values[i] =
            sums.values[i] + (i < s.offsets.back() * outs ? want_y.values[i] / 2 : 0);
      EXPECT_TRUE(near(sums.tensor, want_y));
    }
  }
}

}  // namespace
}  // namespace megalith
