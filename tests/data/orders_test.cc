// GPT-NeoX's and Megatron-DeepSpeed's splits and shuffles, against values worked out with NumPy.
#include "data/sample_order.h"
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
  const SampleOrder neox = megatron_order(lengths, {7, 4, 1234, Ordering::kNeox});
  EXPECT_THAT(neox.sequences, ElementsAre(2, 1, 2, 0, 0, 1, 3, 3));
  EXPECT_THAT(neox.windows, ElementsAre(8, 5, 6, 0, 4, 3, 2, 9, 7, 1));
  const SampleOrder other = megatron_order(lengths, {7, 4, 1234, Ordering::kMegatronDeepSpeed});
  EXPECT_THAT(other.windows, ElementsAre(0, 2, 4, 3, 1, 5, 9, 8, 7, 6));
}

}  // namespace
}  // namespace megalith
