// Attention's softmax over a block of queries, a tile of keys at a time.
//
// Scores are held transposed, [key][query], so that a vector spans queries. The softmax then needs
// no sums across lanes, and keys and values enter every product in the order they are stored.
#if defined(MEGALITH_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEGALITH_SOFTMAX_INL_H
#undef MEGALITH_SOFTMAX_INL_H
#else
#define MEGALITH_SOFTMAX_INL_H
#endif

#include "backend/cpu/attention/multiplier-inl.h"
#include "backend/cpu/attention/work_split.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileKeys = 96;
inline constexpr int64_t kStripQueries = 32;  // A tile takes or leaves this many together.
static_assert(kBlockQueries % kStripQueries == 0 && kStripQueries % (2 * kLanes) == 0);
static_assert(kStripQueries % kAmxSide == 0 && kTileKeys % kAmxSide == 0);

// Some keys, and the block's queries [first_query, end_query) that may see them.
struct KeyTile {
  int64_t first, count, first_query, end_query;

  int64_t queries() const { return end_query - first_query; }
};

// softmax(scale · scores)·values
class RunningSoftmax {
 public:
  RunningSoftmax(int64_t size, float scale, Multiplier multiplier, ScratchMatrixAllocator& memory)
      : out(memory.take(size, kBlockQueries)), size_(size), scale_(scale), by_(multiplier) {}

  // Overwrites the scores. `kept` is dropout's mask, if there is one. values: [size, the tile's
  // keys]
  void add(const KeyTile& tile, Dense scores, Dense kept, Strided values) {
    for (int64_t i = tile.first_query; i < tile.end_query; i += 2 * kLanes) {
      soften(scores.at(0, i), kept.at(0, i), tile.count, i);
    }
    const Dense odds = scores.at(0, tile.first_query);
    by_.multiply(values, by_.right(odds, tile.count, tile.queries(), odds),
                 out.at(0, tile.first_query), {size_, tile.queries(), tile.count}, true);
  }

  const Dense out;  // [size, kBlockQueries], still to be divided by `total`.
  float largest[kBlockQueries] = {}, total[kBlockQueries] = {};

 private:
  // Replaces each score with exp(score - the largest so far), and rescales the running sums to
  // match. It takes two vectors of queries from `first`, so that their dependency chains overlap.
  void soften(Dense scores, Dense kept, int64_t keys, int64_t first) {
    const Dense sums = out.at(0, first);
    const Vec scale = splat(scale_);
    Vec most[] = {splat(-kInfinity), splat(-kInfinity)};
    for (int64_t j = 0; j < keys; ++j) {
      most[0] = hn::Max(most[0], load(scores[j]));
      most[1] = hn::Max(most[1], load(scores[j] + kLanes));
    }
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      const int64_t i = v * kLanes;
      const Vec before = load(largest + first + i), base = hn::Max(before, most[v] * scale);
      const Vec fade = exponential(before - base);
      Vec sum = load(total + first + i) * fade;
      const Vec factor = scale * splat(kLog2E), shift = base * splat(kLog2E);
      for (int64_t j = 0; j < keys; ++j) {
        const Vec odds = power_of_two(hn::MulSub(load(scores[j] + i), factor, shift));
        sum = sum + odds;
        store(kept.data ? odds * load(kept[j] + i) : odds, scores[j] + i);
      }
      for (int64_t c = 0, size = size_; c < size; ++c) store(load(sums[c] + i) * fade, sums[c] + i);
      store(base, largest + first + i);
      store(sum, total + first + i);
    }
  }

  int64_t size_;
  float scale_;
  Multiplier by_;
};

inline void cap_scores(const KeyTile& tile, float cap, Dense scores) {
  for (int64_t j = 0; j < tile.count; ++j) {
    for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes)
      store(soft_capped(load(scores[j] + i), cap), scores[j] + i);
  }
}

// Puts -inf in the tile's scores, except for each query's keys from its first to its last.
// Positions are below 2^24, so they compare exactly as floats.
inline void mask(const KeyTile& tile, const float* first_keys, const float* last_keys,
                 Dense scores) {
  for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes) {
    const Vec first = load(first_keys + i), last = load(last_keys + i);
    for (int64_t j = 0; j < tile.count; ++j) {
      const Vec key = splat(float(tile.first + j));
      const auto hidden = hn::Or(key > last, key < first);
      store(hn::IfThenElse(hidden, splat(-kInfinity), load(scores[j] + i)), scores[j] + i);
    }
  }
}

}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
