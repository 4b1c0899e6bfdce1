// Attention's backward pass. With P the probabilities, found again from the scores and log sums:
//
//   dV += Pᵀ·dO      dS = P ∘ (dO·Vᵀ - rowsum(dO ∘ O))      dQ += dS·K      dK += dSᵀ·Q
//
// A thread sums dK and dV of a group in its own memory. Where threads share a group, their sums
// are added afterwards in the threads' order.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/attention/backward.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

struct GroupSums {
  Dense d_keys, d_values;  // [length, width], still to be scaled
  Dense d_key_bias;        // [1, length], likewise
};

class Backward {
 public:
  Backward(const op::AttentionBackward& op, const AttentionWorkSplit& plan,
           ScratchMatrixAllocator& memory)
      : op_(op),
        s_(op.forward, plan, memory),
        d_out_(s_.width, memory),
        d_queries_across_(memory.take(s_.width, kBlockQueries)),
        d_scores_(memory.take(kTileKeys, kBlockQueries)),
        begun_(take_sums(memory)),
        joined_(take_sums(memory)) {}

  // Writes out each group that lies wholly in this thread's part of the work.
  void run_partition(int64_t partition) {
    const AmxTiles tiles(s_.plan.bf16_unit());
    const int64_t start = s_.plan.start(partition), per_group = s_.plan.blocks_per_group();
    for (int64_t i = start; i < s_.plan.end(partition); ++i) {
      const bool began_here = i - i % per_group >= start;
      const GroupSums& sums = began_here ? begun_ : joined_;
      if (i == start || i % per_group == 0) {
        clear(sums.d_keys, padded_length());
        clear(sums.d_values, padded_length());
        clear(sums.d_key_bias, 1);
      }
      run_block(s_.plan.block(i), sums);
      if (began_here && (i + 1) % per_group == 0) write_group(i / per_group);
    }
  }

  void add_joined(const Backward& later) const {
    for (int64_t t = 0; t < s_.length; ++t) {
      add_row(Row(later.joined_.d_keys[t]), s_.size, Row(begun_.d_keys[t]));
      add_row(Row(later.joined_.d_values[t]), s_.size, Row(begun_.d_values[t]));
      begun_.d_key_bias[0][t] += later.joined_.d_key_bias[0][t];
    }
  }

  void write_group(int64_t group) const {
    const Heads heads = op_.forward.heads;
    for (int64_t t = 0; t < s_.length; ++t) {
      const Row key = Row(op_.d_qkv, group / heads.kv * s_.length + t) +
                      (heads.query + group % heads.kv) * heads.size;
      for (const Part p : Parts{heads.size}) {
        key.set(p, Row(begun_.d_keys[t])[p] * splat(s_.scale * kept_scale_));
        (key + heads.kv_width()).set(p, Row(begun_.d_values[t])[p] * splat(kept_scale_));
      }
      if (!op_.d_key_bias) continue;
      op_.d_key_bias
          .data<float>()[(group / heads.kv * s_.length + t) * heads.kv + group % heads.kv] =
          begun_.d_key_bias[0][t] * kept_scale_;
    }
  }

 private:
  int64_t padded_length() const { return round_up(s_.length, s_.by.multiple()); }
  GroupSums take_sums(ScratchMatrixAllocator& memory) const {
    return {memory.take(padded_length(), s_.width), memory.take(padded_length(), s_.width),
            memory.take(1, padded_length())};
  }

  void run_block(const QueryBlock& block, const GroupSums& sums) {
    const Multiplier by = s_.by;
    const int64_t width = s_.width;
    s_.start(block);
    s_.read_block(op_.d_out, d_out_);
    clear(d_queries_across_, width);
    for (int64_t i = 0; i < kBlockQueries; ++i) {
      const bool real = i < block.count;
      prefetch(s_.head_of(op_.forward.out, i + kBlockQueries).data(),
               s_.size * size_of(op_.d_out.type()));
      log_sums_[i] = real ? s_.log_sums()[i] : kInfinity;  // So that its probabilities are 0.
      means_[i] = real ? dot(s_.head_of(op_.d_out, i), s_.head_of(op_.forward.out, i), s_.size) /
                             kept_scale_
                       : 0;
    }

    for (KeyTile tile{}; s_.next_tile(tile);) {
      const int64_t q = tile.first_query, keys = tile.count, queries = tile.queries();
      const Dense scores = s_.scores.at(0, q), d_scores = d_scores_.at(0, q);
      by.multiply(s_.values.plain(tile.first), d_out_.transposed.at(0, q), d_scores,
                  {keys, queries, width}, false);
      softmax_backward(tile);
      if (op_.d_key_bias) add_column_sums(tile, sums.d_key_bias[0]);
      by.multiply(by.left(scores, keys, queries, scores).plain(), d_out_.plain.at(by.words(q), 0),
                  sums.d_values.at(tile.first, 0), {keys, width, queries}, true);
      // The probabilities are no longer needed, so their buffer is reused.
      by.multiply(by.left(d_scores, keys, queries, scores).plain(),
                  s_.queries.plain.at(by.words(q), 0), sums.d_keys.at(tile.first, 0),
                  {keys, width, queries}, true);
      by.multiply(s_.keys.transposed(tile.first), by.right(d_scores, keys, queries, scores),
                  d_queries_across_.at(0, q), {width, queries, keys}, true);
    }

    float scales[kBlockQueries];
    std::fill_n(scales, kBlockQueries, s_.scale * kept_scale_);
    s_.write_block(d_queries_across_, scales, op_.d_qkv);
  }

  // Scores become the probabilities that dropout kept, and dO·Vᵀ becomes dS.
  void softmax_backward(const KeyTile tile) const {
    const Dense scores = s_.scores, d_scores = d_scores_, kept = s_.kept;
    const Vec scale = splat(s_.scale * kLog2E);
    const bool drops = bool(op_.forward.dropout);
    const float cap = op_.forward.soft_cap / s_.scale;
    for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes) {
      const Vec log_sum = load(log_sums_ + i) * splat(kLog2E), mean = load(means_ + i);
      for (int64_t j = 0; j < tile.count; ++j) {
        const Vec score = load(scores[j] + i), p = power_of_two(hn::MulSub(score, scale, log_sum));
        const Vec factor = drops ? load(kept[j] + i) : splat(1);
        store(p * factor, scores[j] + i);
        const Vec d_score = p * hn::MulSub(load(d_scores[j] + i), factor, mean);
        store(cap > 0 ? d_score * soft_cap_slope(score, cap) : d_score, d_scores[j] + i);
      }
    }
  }

  // Of dS, without its diagonal.
  void add_column_sums(const KeyTile& tile, float* sums) const {
    for (int64_t j = 0; j < tile.count; ++j) {
      Vec sum = splat(0);
      for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes)
        sum = sum + s_.after(tile.first + j, i, load(d_scores_[j] + i));
      sums[tile.first + j] += sum_of(sum);
    }
  }

  const op::AttentionBackward& op_;
  const float kept_scale_ = op_.forward.dropout.scale();  // Left out of dS and P until the end.
  BlockScores s_;
  BlockRows d_out_;
  Dense d_queries_across_, d_scores_;
  GroupSums begun_;   // Of the latest group whose first block is in this partition.
  GroupSums joined_;  // Of the group that an earlier partition began.
  float log_sums_[kBlockQueries] = {}, means_[kBlockQueries] = {};
};

void attention_backward(const op::AttentionBackward& op, KernelContext& context) {
  const AttentionWorkSplit plan(op.forward, context);
  const int64_t floats = scratch_floats<Backward>(op, plan), per_group = plan.blocks_per_group();
  float* scratch = context.scratch(plan.partitions() * floats);
  const auto worker = [&](int64_t partition) HWY_ATTR {
    ScratchMatrixAllocator memory(scratch + partition * floats);
    return Backward(op, plan, memory);
  };
  context.for_each(plan.partitions(), [&](int64_t partition, int)
                                          HWY_ATTR { worker(partition).run_partition(partition); });

  // The partition that began an unfinished group collects it from those that follow.
  context.for_each(plan.partitions(), [&](int64_t partition, int) HWY_ATTR {
    const int64_t group = plan.end(partition) / per_group, first = group * per_group;
    if (first == plan.end(partition) || first < plan.start(partition)) return;
    const Backward mine = worker(partition);
    for (int64_t later = partition + 1; plan.start(later) < first + per_group; ++later) {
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
