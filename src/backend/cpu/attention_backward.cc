// Attention's backward pass. With P the probabilities, found again from the scores and log sums:
//
//   dV += Pᵀ·dO      dS = P ∘ (dO·Vᵀ - rowsum(dO ∘ O))      dQ += dS·K      dK += dSᵀ·Q
//
// A thread sums dK and dV of a group in its own memory. Where threads share a group, their sums
// are added afterwards in the threads' order.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/attention_backward.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

struct GroupSums {
  Dense d_keys, d_values;  // [length, size]
};

class Backward {
 public:
  Backward(const op::AttentionBackward& op, const AttentionPlan& plan, Carver& memory)
      : op_(op),
        s_(op.forward, plan, memory),
        d_out_(memory.take(kBlockQueries, s_.size)),
        d_out_across_(memory.take(s_.size, kBlockQueries)),
        d_queries_across_(memory.take(s_.size, kBlockQueries)),
        d_scores_(memory.take(kTileKeys, kBlockQueries)),
        begun_{memory.take(s_.length, s_.size), memory.take(s_.length, s_.size)},
        joined_{memory.take(s_.length, s_.size), memory.take(s_.length, s_.size)} {}

  // Writes out each group that lies wholly in the share.
  void run_share(int64_t share) {
    const int64_t start = s_.plan.start(share), per_group = s_.plan.blocks_per_group();
    for (int64_t i = start; i < s_.plan.end(share); ++i) {
      const bool began_here = i - i % per_group >= start;
      const GroupSums& sums = began_here ? begun_ : joined_;
      if (i == start || i % per_group == 0) {
        clear(sums.d_keys, s_.length);
        clear(sums.d_values, s_.length);
      }
      run_block(s_.plan.block(i), sums);
      if (began_here && (i + 1) % per_group == 0) write_group(i / per_group);
    }
  }

  void add_joined(const Backward& later) const {
    for (int64_t t = 0; t < s_.length; ++t) {
      add_row(Row(later.joined_.d_keys[t]), s_.size, Row(begun_.d_keys[t]));
      add_row(Row(later.joined_.d_values[t]), s_.size, Row(begun_.d_values[t]));
    }
  }

  void write_group(int64_t group) const {
    const Heads heads = op_.forward.heads;
    for (int64_t t = 0; t < s_.length; ++t) {
      const Row key = Row(op_.d_qkv, group / heads.kv * s_.length + t) +
                      (heads.query + group % heads.kv) * heads.size;
      copy_row(Row(begun_.d_keys[t]), heads.size, key);
      copy_row(Row(begun_.d_values[t]), heads.size, key + heads.kv_width());
    }
  }

 private:
  void run_block(const QueryBlock& block, const GroupSums& sums) {
    const int64_t size = s_.size;
    s_.start(block);
    s_.read_block(op_.d_out, 1, d_out_, d_out_across_);
    clear(d_queries_across_, size);
    for (int64_t i = 0; i < kBlockQueries; ++i) {
      const bool real = i < block.count;
      log_sums_[i] = real ? s_.log_sums()[i] : 0;
      means_[i] = real ? dot(Row(d_out_[i]), s_.head_of(op_.forward.out, i), size) : 0;
    }

    for (KeyTile tile{}; s_.next_tile(tile);) {
      const int64_t q = tile.first_query, keys = tile.count, queries = tile.queries();
      const Dense probabilities = s_.scores.at(0, q), d_scores = d_scores_.at(0, q);
      multiply(s_.values.at(tile.first, 0).plain(), d_out_across_.at(0, q), d_scores,
               {keys, queries, size}, false);
      softmax_backward(tile);
      multiply(probabilities.plain(), d_out_.at(q, 0), sums.d_values.at(tile.first, 0),
               {keys, size, queries}, true);
      multiply(d_scores.plain(), s_.queries.at(q, 0), sums.d_keys.at(tile.first, 0),
               {keys, size, queries}, true);
      multiply(s_.keys.at(tile.first, 0).transposed(), d_scores, d_queries_across_.at(0, q),
               {size, queries, keys}, true);
    }

    float scales[kBlockQueries];
    std::fill_n(scales, kBlockQueries, s_.scale);
    s_.write_block(d_queries_across_, scales, op_.d_qkv);
  }

  // Scores become the probabilities that dropout kept, and dO·Vᵀ becomes dS.
  void softmax_backward(const KeyTile tile) const {
    const Dense scores = s_.scores, d_scores = d_scores_, kept = s_.kept;
    const bool drops = bool(op_.forward.dropout);
    for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes) {
      const Vec log_sum = load(log_sums_ + i), mean = load(means_ + i);
      for (int64_t j = 0; j < tile.count; ++j) {
        const Vec p = exponential(load(scores[j] + i) - log_sum);
        const Vec factor = drops ? load(kept[j] + i) : splat(1);
        store(p * factor, scores[j] + i);
        store(p * hn::MulSub(load(d_scores[j] + i), factor, mean), d_scores[j] + i);
      }
    }
  }

  const op::AttentionBackward& op_;
  BlockScores s_;
  Dense d_out_, d_out_across_, d_queries_across_, d_scores_;
  GroupSums begun_;   // Of the latest group whose first block is in this share.
  GroupSums joined_;  // Of the group that an earlier share began.
  float log_sums_[kBlockQueries] = {}, means_[kBlockQueries] = {};
};

void attention_backward(const op::AttentionBackward& op, Team& team) {
  const AttentionPlan plan(op.forward, team.size());
  const int64_t floats = scratch_floats<Backward>(op, plan), per_group = plan.blocks_per_group();
  float* scratch = team.scratch(plan.shares() * floats);
  const auto worker = [&](int64_t share) HWY_ATTR {
    Carver memory(scratch + share * floats);
    return Backward(op, plan, memory);
  };
  team.for_each(plan.shares(),
                [&](int64_t share, int) HWY_ATTR { worker(share).run_share(share); });

  // The share that began an unfinished group collects it from those that follow.
  team.for_each(plan.shares(), [&](int64_t share, int) HWY_ATTR {
    const int64_t group = plan.end(share) / per_group, first = group * per_group;
    if (first == plan.end(share) || first < plan.start(share)) return;
    const Backward mine = worker(share);
    for (int64_t later = share + 1; plan.start(later) < first + per_group; ++later) {
      mine.add_joined(worker(later));
    }
    mine.write_group(group);
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::AttentionBackward, attention_backward)
}  // namespace megalith::cpu
#endif
