// Attention of new tokens over a paged cache. A prompt's tokens go in blocks, through the tiles
// that training uses. A single decoded token reuses a read of the cache only within its group of
// heads, so it uses dot products, over ranges of the cache that are divided among the threads.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/attention/cached.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention/softmax-inl.h"
#include "backend/cpu/matmul/dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPage = PagedCache::kPage;
constexpr int64_t kMinBlock = 4;         // Fewer tokens than this go one by one.
constexpr int64_t kStretch = 8 * kPage;  // Fixed, so that the thread count changes no bits.

// One key head of one token.
struct TokenHead {
  const op::CachedAttention& op;
  int64_t t, head;

  int64_t slot() const { return op.token_slots.slots.data<int32_t>()[t]; }
  int64_t cache_position() const {
    return op.cache_positions ? op.cache_positions.data<int32_t>()[t * op.heads.kv + head]
                              : op.token_slots.indices.data<int32_t>()[t];
  }
  int64_t first_entry() const { return window_start(cache_position(), op.window); }

  // The token's query for the `nth` query head of its group.
  Row query(int64_t nth) const { return column(op.qkv, head * op.heads.group() + nth); }
  Row out(int64_t nth) const { return column(op.out, head * op.heads.group() + nth); }
  Row key() const { return column(op.qkv, op.heads.query + head); }
  Row value() const { return key() + op.heads.kv_width(); }
  float scale() const { return 1 / std::sqrt(float(op.heads.size)); }
  float own_score(int64_t nth) const {
    const float score = scale() * dot(query(nth), key(), op.heads.size);
    return op.soft_cap > 0 ? op.soft_cap * std::tanh(score / op.soft_cap) : score;
  }
  float sink(int64_t nth) const {
    if (!op.sinks) return -kInfinity;
    return hn::GetLane(Row(op.sinks)[{head * op.heads.group() + nth, 1}]);
  }

  // The cached keys from `entry` to `end` or to the end of its page.
  Tensor keys(int64_t entry, int64_t end) const { return stored(entry, end, 0); }
  Tensor values(int64_t entry, int64_t end) const { return stored(entry, end, kPage); }

 private:
  Row column(ConstTensor tensor, int64_t index) const {
    return Row(tensor, t) + index * op.heads.size;
  }
  Tensor stored(int64_t entry, int64_t end, int64_t below) const {
    const int32_t page = op.cache.table.data<int32_t>()[op.cache.cell(slot(), head, entry)];
    return op.cache.pool.slice(PagedCache::key_row(page, entry) + below,
                               std::min(end - entry, kPage - entry % kPage));
  }
};

void append(const TokenHead& token_head) {
  const op::CachedAttention& op = token_head.op;
  const int64_t size = op.heads.size, cache_position = token_head.cache_position();
  if (op.cache_positions) token_head.key().set({size - 1, 1}, splat(0));
  const TokenHead next{op, token_head.t + 1, token_head.head};
  if (next.t < op.qkv.rows() && next.slot() == token_head.slot() &&
      next.cache_position() == cache_position)
    return;
  copy_row(token_head.key(), size, Row(token_head.keys(cache_position, cache_position + 1)));
  copy_row(token_head.value(), size, Row(token_head.values(cache_position, cache_position + 1)));
}

void widen_rows(ConstTensor from, Dense to) {
  for (int64_t i = 0; i < from.rows(); ++i) copy_row(Row(from, i), from.columns(), Row(to[i]));
}

// One query head of up to kBlockQueries tokens of a sequence.
class BlockWorker {
 public:
  BlockWorker(int64_t size, ScratchMatrixAllocator& memory)
      : size_(size),
        rows_(memory.take(kBlockQueries, size)),
        queries_(memory.take(size, kBlockQueries)),
        keys_(memory.take(kTileKeys, size)),
        values_(memory.take(kTileKeys, size)),
        scores_(memory.take(kTileKeys, kBlockQueries)),
        mix_(size, 1, Multiplier(), memory) {}

  void run(const TokenHead& first, int64_t count, int64_t nth) {
    // Lanes past the count repeat the last token.
    const auto token_head = [&](int64_t i) {
      return TokenHead{first.op, first.t + std::min(i, count - 1), first.head};
    };
    const int64_t lanes = round_up(count, 2 * kLanes);
    float first_keys[kBlockQueries], last_keys[kBlockQueries];
    for (int64_t i = 0; i < lanes; ++i) {
      const Row query = token_head(i).query(nth);
      for (const Part p : Parts{size_}) store(query[p] * splat(first.scale()), rows_[i] + p.at);
      first_keys[i] = float(token_head(i).first_entry());
      last_keys[i] = float(token_head(i).cache_position() - 1);
    }
    transpose(rows_, lanes, size_, queries_);

    // The softmax starts from each token's own key and value.
    for (int64_t i = 0; i < lanes; ++i) {
      copy_row(token_head(i).value(), size_, Row(rows_[i]));
      mix_.largest[i] = token_head(i).own_score(nth);
      mix_.total[i] = 1;
    }
    transpose(rows_, lanes, size_, mix_.out);

    const TokenHead last = token_head(count);
    for (int64_t at = first.first_entry(); at < last.cache_position(); at += kTileKeys) {
      const KeyTile tile{at, std::min(kTileKeys, last.cache_position() - at), 0, lanes};
      const int64_t end = at + tile.count;
      for (int64_t entry = at; entry < end; entry = round_up(entry + 1, kPage)) {
        widen_rows(first.keys(entry, end), keys_.at(entry - at, 0));
        widen_rows(first.values(entry, end), values_.at(entry - at, 0));
      }
      Multiplier().multiply(keys_.plain(), queries_, scores_, {tile.count, lanes, size_}, false);
      if (first.op.soft_cap > 0) cap_scores(tile, first.op.soft_cap, scores_);
      if (end > first.cache_position() || at < last.first_entry())
        mask(tile, first_keys, last_keys, scores_);
      mix_.add(tile, scores_, {}, values_.transposed());
    }

    transpose(mix_.out, size_, lanes, rows_);
    for (int64_t i = 0; i < count; ++i) {
      const Row out = token_head(i).out(nth);
      const Vec total = splat(mix_.total[i] + std::exp(first.sink(nth) - mix_.largest[i]));
      for (const Part p : Parts{size_}) out.set(p, load(rows_[i] + p.at) / total);
    }
  }

 private:
  int64_t size_;
  Dense rows_, queries_, keys_, values_, scores_;
  RunningSoftmax mix_;
};

// The partial attention over one range of the cache, for each query head of a group: a row of Σ
// exp(score)·value, and two statistics.
struct Partial {
  Dense sums, stats;  // The largest score, and the sum of exp(score - largest).

  Partial(Heads heads, ScratchMatrixAllocator& memory)
      : sums(memory.take(heads.group(), heads.size)), stats(memory.take(heads.group(), 2)) {}
};

class StretchWorker {
 public:
  StretchWorker(Heads heads, ScratchMatrixAllocator& memory)
      : group_(heads.group()),
        size_(heads.size),
        queries_(memory.take(group_, size_)),
        scores_(memory.take(group_, kStretch + kDotColumns)),
        values_(memory.take(kPage, size_)) {}

  void run(const TokenHead& token_head, int64_t first, const Partial& partial) {
    const int64_t end = std::min(first + kStretch, token_head.cache_position());
    const auto after = [](int64_t entry) { return round_up(entry + 1, kPage); };
    for (int64_t i = 0; i < group_; ++i) {
      const Row query = token_head.query(i);
      for (const Part p : Parts{size_})
        store(query[p] * splat(token_head.scale()), queries_[i] + p.at);
    }
    for (int64_t at = first; at < end; at = after(at)) {
      const Tensor next =
          after(at) < end ? token_head.keys(after(at), end) : token_head.values(first, end);
      dot_rows({queries_, token_head.keys(at, end), scores_.at(0, at - first), group_,
                next.data<char>()});
    }
    const float cap = token_head.op.soft_cap;
    for (int64_t i = 0; i < group_; ++i) {
      const Row scores(scores_[i]);
      for (const Part p : Parts{cap > 0 ? end - first : 0})
        scores.set(p, soft_capped(scores[p], cap));
      soften(scores, end - first, partial.stats[i]);
    }

    for (int64_t at = first; at < end; at = after(at)) {
      const Tensor values = token_head.values(at, end);
      const Tensor next = after(at) < end ? token_head.values(after(at), end) : Tensor();
      for (int64_t line = 0; line < next.bytes(); line += 64)
        hwy::Prefetch(next.data<char>() + line);
      const bool as_stored = values.type() == DType::kF32 && size_ % kTileColumns == 0;
      if (!as_stored) widen_rows(values, values_);
      Multiplier().multiply(scores_.at(0, at - first).plain(),
                            as_stored ? Dense{values.data<float>(), size_} : values_, partial.sums,
                            {group_, size_, values.rows()}, at > first);
    }
  }

 private:
  static void soften(Row scores, int64_t count, float* stats) {
    Vec most = splat(-kInfinity), total = splat(0);
    for (const Part p : Parts{count}) most = hn::Max(most, p.else_fill(scores[p], -kInfinity));
    stats[0] = max_of(most);
    for (const Part p : Parts{count}) {
      const Vec odds = p.else_fill(exponential(scores[p] - splat(stats[0])), 0);
      scores.set(p, odds);
      total = total + odds;
    }
    stats[1] = sum_of(total);
  }

  int64_t group_, size_;
  Dense queries_, scores_, values_;
};

// Joins a token's own key and value with what its stretches gave.
void join_stretches(const TokenHead& token_head, std::span<const Partial> partials) {
  for (int64_t i = 0; i < token_head.op.heads.group(); ++i) {
    const float own_score = token_head.own_score(i);
    float largest = own_score;
    for (const Partial& partial : partials) largest = std::max(largest, partial.stats[i][0]);
    const float own_odds = std::exp(own_score - largest);
    float total = own_odds + std::exp(token_head.sink(i) - largest);
    for (const Partial& partial : partials) {
      float& odds = partial.stats[i][0] = std::exp(partial.stats[i][0] - largest);
      total += odds * partial.stats[i][1];
    }
    for (const Part p : Parts{token_head.op.heads.size}) {
      Vec sum = token_head.value()[p] * splat(own_odds);
      for (const Partial& partial : partials) {
        sum = hn::MulAdd(Row(partial.sums[i])[p], splat(partial.stats[i][0]), sum);
      }
      token_head.out(i).set(p, sum / splat(total));
    }
  }
}

struct Plan {
  struct Task {
    TokenHead token_head;
    int64_t first, count;
  };
  std::vector<Task> blocks;     // The query head `first` of a group, for `count` tokens.
  std::vector<Task> stretches;  // From the entry `first`.
  std::vector<Task> lone;       // A token that has `count` stretches, from number `first`.

  explicit Plan(const op::CachedAttention& op) {
    const int32_t* slots = op.token_slots.slots.data<int32_t>();
    for (int64_t t = 0, count = 0; t < op.qkv.rows(); t += count) {
      const int64_t most = std::min(kBlockQueries, op.qkv.rows() - t);
      for (count = 1; count < most && slots[t + count] == slots[t];) ++count;
      if (count < kMinBlock) count = 1;
      for (int64_t head = 0; head < op.heads.kv; ++head) add({op, t, head}, count);
    }
  }

 private:
  void add(const TokenHead& token_head, int64_t count) {
    if (count > 1) {
      for (int64_t i = 0; i < token_head.op.heads.group(); ++i)
        blocks.push_back({token_head, i, count});
      return;
    }
    const int64_t before = std::ssize(stretches);
    for (int64_t at = token_head.first_entry(); at < token_head.cache_position(); at += kStretch) {
      stretches.push_back({token_head, at, 0});
    }
    lone.push_back({token_head, before, std::ssize(stretches) - before});
  }
};

void cached_attention(const op::CachedAttention& op, KernelContext& context) {
  const Heads heads = op.heads;
  context.for_each_row(op.qkv.rows(), op.qkv.columns(), [&](int64_t t) HWY_ATTR {
    for (int64_t head = 0; head < heads.kv; ++head) append({op, t, head});
  });

  const Plan plan(op);
  std::vector<BlockWorker> block_workers;
  std::vector<StretchWorker> stretch_workers;
  std::vector<Partial> partials;
  const auto carve = [&](ScratchMatrixAllocator memory) HWY_ATTR {
    block_workers.clear(), stretch_workers.clear(), partials.clear();
    for (int thread = 0; thread < context.size(); ++thread) {
      if (!plan.blocks.empty()) block_workers.emplace_back(heads.size, memory);
      stretch_workers.emplace_back(heads, memory);
    }
    for (size_t i = 0; i < plan.stretches.size(); ++i) partials.emplace_back(heads, memory);
    return memory.used();
  };
  carve(ScratchMatrixAllocator(context.scratch(carve(ScratchMatrixAllocator()))));

  const int64_t blocks = std::ssize(plan.blocks);
  context.for_each(blocks + std::ssize(partials), [&](int64_t index, int thread) HWY_ATTR {
    if (index < blocks) {  // The last blocks are the longest, so they go first.
      const Plan::Task& block = plan.blocks[blocks - 1 - index];
      return block_workers[thread].run(block.token_head, block.count, block.first);
    }
    const Plan::Task& stretch = plan.stretches[index - blocks];
    stretch_workers[thread].run(stretch.token_head, stretch.first, partials[index - blocks]);
  });
  context.for_each_row(std::ssize(plan.lone), 16 * heads.size, [&](int64_t index) HWY_ATTR {
    const Plan::Task& token = plan.lone[index];
    join_stretches(token.token_head, std::span(partials).subspan(token.first, token.count));
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::CachedAttention, cached_attention)
}  // namespace megalith::cpu
#endif
