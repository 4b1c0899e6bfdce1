// Attention's forward pass, a tile of keys at a time with a running softmax.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

class Forward {
 public:
  Forward(const op::Attention& op, const AttentionPlan& plan, Carver& memory)
      : s_(op, plan, memory), out_across_(memory.take(s_.size, kBlockQueries)) {}

  void run(const QueryBlock& block) {
    s_.start(block);
    clear(out_across_, s_.size);
    // Finite, so that a query which has seen nothing yet gets odds of 0 and not NaN.
    std::fill_n(largest_, kBlockQueries, -1e30F);
    std::fill_n(total_, kBlockQueries, 0.0F);

    for (KeyTile tile{}; s_.next_tile(tile);) {
      for (int64_t i = tile.first_query; i < tile.end_query; i += 2 * kLanes) soften(tile.count, i);
      multiply(s_.values.at(tile.first, 0).transposed(), s_.scores.at(0, tile.first_query),
               out_across_.at(0, tile.first_query), {s_.size, tile.queries(), tile.count}, true);
    }

    for (int64_t i = 0; i < block.count; ++i) {
      s_.log_sums()[i] = largest_[i] + std::log(total_[i]);
      total_[i] = 1 / total_[i];
    }
    s_.write_block(out_across_, total_, s_.op.out);
  }

 private:
  // Turns scores into odds against the largest score so far, and brings what has been summed to
  // the same base. Takes two vectors of queries from `first`, so that their chains overlap.
  void soften(int64_t keys, int64_t first) {
    const Dense scores = s_.scores.at(0, first), kept = s_.kept.at(0, first);
    const Dense out = out_across_.at(0, first);
    const bool drops = bool(s_.op.dropout);
    Vec largest[] = {load(largest_ + first), load(largest_ + first + kLanes)};
    for (int64_t j = 0; j < keys; ++j) {
      largest[0] = hn::Max(largest[0], load(scores[j]));
      largest[1] = hn::Max(largest[1], load(scores[j] + kLanes));
    }
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      const int64_t i = v * kLanes;
      const Vec fade = exponential(load(largest_ + first + i) - largest[v]);
      Vec total = load(total_ + first + i) * fade;
      for (int64_t j = 0; j < keys; ++j) {
        const Vec odds = exponential(load(scores[j] + i) - largest[v]);
        total = total + odds;
        store(drops ? odds * load(kept[j] + i) : odds, scores[j] + i);
      }
      for (int64_t c = 0, size = s_.size; c < size; ++c) store(load(out[c] + i) * fade, out[c] + i);
      store(largest[v], largest_ + first + i);
      store(total, total_ + first + i);
    }
  }

  BlockScores s_;
  Dense out_across_;  // [size, kBlockQueries]
  float largest_[kBlockQueries] = {}, total_[kBlockQueries] = {};
};

void attention(const op::Attention& op, Team& team) {
  const AttentionPlan plan(op, team.size());
  const int64_t floats = scratch_floats<Forward>(op, plan);
  float* scratch = team.scratch(plan.shares() * floats);
  team.for_each(plan.shares(), [&](int64_t share, int) HWY_ATTR {
    Carver memory(scratch + share * floats);
    Forward forward(op, plan, memory);
    for (int64_t i = plan.start(share); i < plan.end(share); ++i) forward.run(plan.block(i));
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Attention, attention)
}  // namespace megalith::cpu
#endif
