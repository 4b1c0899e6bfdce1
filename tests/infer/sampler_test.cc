#include "infer/sampler.h"

#include <cmath>

#include "support/helpers.h"

namespace megalith {
namespace {

// The share of each token over evenly spread draws.
std::vector<double> shares(const Sampling& sampling, const std::vector<int32_t>& so_far = {}) {
  constexpr int kDraws = 2000;
  const std::vector<float> logits{std::log(0.5F), std::log(4.0F), 0, std::log(2.5F)};
  std::vector<double> counts(logits.size());
  for (int i = 0; i < kDraws; ++i) {
    counts.at(sample(logits, sampling, so_far, (i + 0.5) / kDraws)) += 1.0 / kDraws;
  }
  return counts;
}

auto as_odds(std::vector<double> odds) {
  const double total = odds[0] + odds[1] + odds[2] + odds[3];
  for (double& each : odds) each /= total;
  return testing::Pointwise(testing::DoubleNear(1e-3), odds);
}

TEST(Sampler, DrawsByTheOddsThatEachSettingLeaves) {
  EXPECT_THAT(shares({.temperature = 1}), as_odds({0.5, 4, 1, 2.5}));
  EXPECT_THAT(shares({.temperature = 0.5}), as_odds({0.25, 16, 1, 6.25}));
  EXPECT_THAT(shares({.temperature = 0}), as_odds({0, 1, 0, 0}));
  EXPECT_THAT(shares({.temperature = 1, .top_k = 3}), as_odds({0, 4, 1, 2.5}));
  EXPECT_THAT(shares({.temperature = 1, .top_p = 0.8}), as_odds({0, 4, 0, 2.5}));
  EXPECT_THAT(shares({.temperature = 1, .top_p = 0}), as_odds({0, 1, 0, 0}));
  // The share is of what top-k left: 6.5 of 7.5 holds 0.85, and 6.5 of 8 would not.
  EXPECT_THAT(shares({.temperature = 1, .top_k = 3, .top_p = 0.85}), as_odds({0, 4, 0, 2.5}));
  EXPECT_THAT(shares({.repetition_penalty = 2, .temperature = 1}, {0, 1, 1}),
              as_odds({0.25, 2, 1, 2.5}));
  EXPECT_THAT(shares({.repetition_penalty = 2, .temperature = 0}, {1}), as_odds({0, 0, 0, 1}));
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  EXPECT_THAT(error_of([] {
                sample(std::vector{1.0F, NAN}, {}, {}, 0.5);
              }),
              HasSubstr("not finite"));
}

}  // namespace
}  // namespace megalith
