#include "data/order/sample_order.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace megalith {
namespace {

// numpy.random.RandomState.shuffle. std::shuffle draws differently. The draws do not depend on the
// values, so a block of them is made first, while their cache lines arrive.
template <typename T>
void shuffle(std::span<T> values, std::mt19937& random, std::atomic<int64_t>* done) {
  std::array<uint64_t, 256> draws;
  for (uint64_t end = values.size(); end > 1;) {
    const uint64_t count = std::min<uint64_t>(draws.size(), end - 1);
    for (uint64_t made = 0; made < count;) {
      const uint64_t i = end - 1 - made;
      uint64_t j = random();
      if (i > UINT32_MAX) j = j << 32 | random();
      j &= ~uint64_t{0} >> std::countl_zero(i);
      __builtin_prefetch(&values[std::min(i, j)], 1);
      draws[made] = j;
      made += j <= i;
    }
    for (const uint64_t j : std::span(draws).first(count)) std::swap(values[--end], values[j]);
    if (done) *done += int64_t(count);
  }
}

// Reproduces numpy.sum, which halves the range down to blocks of 128 and sums those in eight lanes.
double pairwise_sum(std::span<const double> x) {
  if (x.size() > 128) {
    const size_t half = x.size() / 16 * 8;
    return pairwise_sum(x.first(half)) + pairwise_sum(x.subspan(half));
  }
  const size_t whole = x.size() / 8 * 8;
  double s[8] = {};
  for (size_t i = 0; i < whole; ++i) s[i % 8] += x[i];
  const double lanes = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
  return std::accumulate(x.begin() + whole, x.end(), lanes);
}

}  // namespace

std::vector<double> normalised(std::span<const double> weights) {
  const double sum = pairwise_sum(weights);
  std::vector<double> shares;
  for (const double weight : weights) shares.push_back(weight / sum);
  return shares;
}

std::array<int64_t, 4> split_bounds(const std::array<double, 3>& weights, int64_t sequences,
                                    Ordering ordering) {
  const std::vector<double> shares = normalised(weights);
  std::array<int64_t, 4> bounds{};
  if (ordering != Ordering::kMegatron) {
    // Each size is rounded by itself, and the first takes up the difference.
    for (size_t k = 0; k < shares.size(); ++k)
      bounds[k + 1] = bounds[k] + std::llrint(shares[k] * double(sequences));
    const int64_t excess = bounds[3] - sequences;
    for (size_t k = 1; k < bounds.size(); ++k) bounds[k] = std::max<int64_t>(0, bounds[k] - excess);
    return bounds;
  }
  double below = 0;
  for (size_t k = 0; k < shares.size(); ++k) {
    below += shares[k];
    bounds[k + 1] = std::llrint(below * double(sequences));  // Ties go to even, as in Python.
  }
  return bounds;
}

OrderShape::OrderShape(int64_t sequences, int64_t tokens, const SampleRequest& request) {
  const int64_t stride = request.sequence_length;
  MEGALITH_CHECK(tokens > 0 && stride > 0 && sequences <= INT32_MAX);
  // In floating point, since an absurd request must not overflow before it is refused.
  const double passes = double(request.samples) * double(stride) / double(tokens) + 1;
  if (passes * double(sequences) >= 0x1p33 || passes * double(tokens) >= 0x1p58) {
    throw Error(Status::kRefused, cause::kHostOom,
                fmt::format("{} samples are {:.3g} passes over one data set, too many to put in "
                            "order; ask for fewer iterations or samples",
                            human_count(request.samples), passes));
  }
  const auto windows_in = [&](int64_t epochs) { return (epochs * tokens - 1) / stride; };
  const int64_t epochs = request.samples * stride / tokens + 1;
  // A last epoch that is mostly unread is shuffled separately, so that the other epochs are read in
  // full.
  const bool apart =
      request.ordering != Ordering::kNeox && epochs > 1 &&
      request.samples - windows_in(epochs - 1) < static_cast<int64_t>(0.8 * double(windows_in(1)));
  slots = epochs * sequences;
  samples = windows_in(epochs);
  first_slots = (epochs - apart) * sequences;
  first_samples = windows_in(epochs - apart);
}

SampleOrder megatron_order(std::span<const int32_t> lengths, const SampleRequest& request,
                           std::atomic<int64_t>* done) {
  const int64_t count = std::ssize(lengths);
  const OrderShape shape(count, std::accumulate(lengths.begin(), lengths.end(), int64_t{0}),
                         request);
  std::mt19937 random(request.seed);
  const auto shuffle_in_two = [&](auto& values, int64_t first_part) {
    shuffle(std::span(values).first(first_part), random, done);
    shuffle(std::span(values).subspan(first_part), random, done);
  };

  SampleOrder order{std::vector<int32_t>(shape.slots),
                    std::vector<SampleOrder::Start>(shape.samples)};
  for (auto epoch = order.sequences.begin(); epoch != order.sequences.end(); epoch += count) {
    std::iota(epoch, epoch + count, 0);
  }
  shuffle_in_two(order.sequences, shape.first_slots);

  int64_t slot = 0, offset = 0;
  for (SampleOrder::Start& start : order.starts) {
    while (offset >= lengths[order.sequences[slot]]) offset -= lengths[order.sequences[slot++]];
    start = {uint64_t(slot), uint64_t(offset)};
    offset += request.sequence_length;
  }
  shuffle_in_two(order.starts, shape.first_samples);
  return order;
}

// A Feistel network permutes the numbers of an even count of bits. Those past `size` go through it
// again.
int64_t permuted(int64_t index, int64_t size, uint64_t key) {
  const int half = (int(std::bit_width(uint64_t(size - 1))) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half, right = index & mask;
    for (uint64_t round = 0; round < 6; ++round) {
      const std::array words{key, round, right};
      left = std::exchange(right, left ^ (XXH3_64bits(words.data(), sizeof words) & mask));
    }
    index = int64_t(left << half | right);
  } while (index >= size);
  return index;
}

}  // namespace megalith
