// GPT-NeoX's and Megatron-DeepSpeed's splits and shuffles, against values worked out with NumPy.
#include <numeric>
#include <random>
#include <set>

#include "data/order/blend_state.h"
#include "data/order/sample_order.h"
#include "support/helpers.h"

namespace megalith {
namespace {

TEST(Orders, OlderSplitsRoundEachSizeByItself) {
  for (const Ordering older : {Ordering::kNeox, Ordering::kMegatronDeepSpeed}) {
    EXPECT_THAT(split_bounds({969, 30, 1}, 1500, older), ElementsAre(0, 1453, 1498, 1500));
    EXPECT_THAT(split_bounds({1, 1, 1}, 10, older), ElementsAre(0, 4, 7, 10));
    EXPECT_THAT(split_bounds({98, 2, 0}, 25, older), ElementsAre(0, 25, 25, 25));
  }
}

TEST(Orders, NeoxShufflesTheLastEpochWithTheOthers) {
  const std::vector<int32_t> lengths{5, 3, 9, 4};
  const auto windows_of = [&](const SampleOrder& order) {
    std::vector<int64_t> windows;
    for (const SampleOrder::Start start : order.starts) {
      auto tokens = int64_t(start.offset);
      for (uint64_t slot = 0; slot < start.slot; ++slot) tokens += lengths[order.sequences[slot]];
      windows.push_back(tokens / 4);
    }
    return windows;
  };
  const SampleOrder neox = megatron_order(lengths, {7, 4, 1234, Ordering::kNeox});
  EXPECT_THAT(neox.sequences, ElementsAre(2, 1, 2, 0, 0, 1, 3, 3));
  EXPECT_THAT(windows_of(neox), ElementsAre(8, 5, 6, 0, 4, 3, 2, 9, 7, 1));
  const SampleOrder other = megatron_order(lengths, {7, 4, 1234, Ordering::kMegatronDeepSpeed});
  EXPECT_THAT(windows_of(other), ElementsAre(0, 2, 4, 3, 1, 5, 9, 8, 7, 6));
}

TEST(Orders, EachLaterPassIsAnotherPermutation) {
  for (const int64_t size : {1, 2, 3, 16, 17, 1000}) {
    std::set<int64_t> seen;
    int64_t same = 0;
    for (int64_t i = 0; i < size; ++i) {
      seen.insert(permuted(i, size, 1));
      same += permuted(i, size, 1) == permuted(i, size, 2);
    }
    EXPECT_EQ(std::ssize(seen), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
    EXPECT_LT(same, 8);
  }
}

// Megatron's loop, which holds the whole blend and starts over after `period` samples.
std::vector<size_t> plain_blend(const std::vector<double>& shares, int64_t size, int64_t period) {
  std::vector<size_t> picks;
  std::vector<double> taken(shares.size());
  for (int64_t i = 0; i < size; ++i) {
    const auto lag = [&](size_t k) {
      return shares[k] * double(std::max<int64_t>(i, 1)) - taken[k];
    };
    size_t chosen = 0;
    for (size_t k = 1; k < shares.size(); ++k) chosen = lag(k) > lag(chosen) ? k : chosen;
    picks.push_back(period > 0 && i >= period ? picks[i - period] : chosen);
    ++taken[chosen];
  }
  return picks;
}

TEST(Orders, ABlendIsTheSameWhereverItIsReadFrom) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<double> weights(1 + random() % 40);
    for (double& weight : weights) weight = double(1 + random() % (round % 3 == 0 ? 2 : 9));
    BlendState state{
        .period = round % 2 ? int64_t(std::accumulate(weights.begin(), weights.end(), 0.0)) : 0};
    for (const double share : normalised(weights)) state.sources.push_back({.share = share});
    const std::vector<size_t> picks = plain_blend(normalised(weights), 700, state.period);
    BlendCursor cursor(state);
    for (int read = 0; read < 50; ++read) {
      const auto index = int64_t(random() % 700);
      if (read % 7 == 0) cursor = BlendCursor(cursor.seek(int64_t(random() % 700)));
      const auto [source, sample] = cursor.pick(index);
      ASSERT_EQ(source, picks[index]) << round;
      ASSERT_EQ(sample, std::count(picks.begin(), picks.begin() + index, source));
    }
  }
}

}  // namespace
}  // namespace megalith
