// What attention's forward and backward passes share: one thread's view of a block of queries.
#if defined(MEGALITH_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEGALITH_ATTENTION_INL_H
#undef MEGALITH_ATTENTION_INL_H
#else
#define MEGALITH_ATTENTION_INL_H
#endif

#include "backend/cpu/attention/softmax-inl.h"
#include "backend/cpu/random-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {

// A head's `size` values from `from`, then zeros up to `width`.
HWY_INLINE void read_head(Row from, int64_t size, int64_t width, float* to) {
  for (const Part p : Parts{size}) store(from[p], to + p.at);
  if (width > size) std::fill(to + size, to + width, 0.0F);
}

// A group's keys or its values, as the left operand of a product, plain or transposed.
class GroupRows {
 public:
  GroupRows(int64_t length, int64_t width, Multiplier multiplier, ScratchMatrixAllocator& memory)
      : width_(width),
        by_(multiplier),
        rows_(memory.take(round_up(length, kChunk), by_.words(width))),
        across_(memory.take(by_.pairs() ? width : 0, by_.words(length))),
        staged_(memory.take(by_.pairs() ? kChunk : 0, width)) {}

  Strided plain(int64_t key) const { return rows_.at(key, 0).plain(); }
  Strided transposed(int64_t key) const {
    return by_.pairs() ? across_.at(0, by_.words(key)).plain() : rows_.at(key, 0).transposed();
  }

  // from: [length, head size]. Rows of zeros follow, which no query sees.
  void read(ConstSubmatrix from) const {
    for (int64_t first = 0; first < from.rows(); first += kChunk) {
      const Dense chunk = by_.pairs() ? staged_ : rows_.at(first, 0);
      for (int64_t i = 0; i < kChunk; ++i) {
        const int64_t size = first + i < from.rows() ? from.columns() : 0;
        prefetch(Row(from, first + i + kChunk).data(), size * size_of(from.type()));
        read_head(Row(from, first + i), size, width_, chunk[i]);
      }
      if (!by_.pairs()) continue;
      by_.left(chunk, kChunk, width_, rows_.at(first, 0));
      transpose(by_.right(chunk, kChunk, width_, chunk), kChunk / 2, width_,
                across_.at(0, first / 2));
    }
  }

 private:
  static constexpr int64_t kChunk = kAmxSide;

  int64_t width_;
  Multiplier by_;
  Dense rows_, across_, staged_;
};

// A block's queries, or the gradient of its output, as the right operand of a product.
struct BlockRows {
  Dense plain;       // [kBlockQueries, width]
  Dense transposed;  // [width, kBlockQueries]

  BlockRows(int64_t width, ScratchMatrixAllocator& memory)
      : plain(memory.take(kBlockQueries, width)), transposed(memory.take(width, kBlockQueries)) {}
};

class BlockScores {
 public:
  BlockScores(const op::Attention& op, const AttentionWorkSplit& plan,
              ScratchMatrixAllocator& memory)
      : op(op),
        plan(plan),
        by(plan.bf16_unit()),
        length(op.attention_mask.sequence_length),
        size(op.heads.size),
        width(round_up(size, by.multiple())),
        scale(1 / std::sqrt(float(size))),
        keys(length, width, by, memory),
        values(length, width, by, memory),
        queries(width, memory),
        scores(memory.take(kTileKeys, kBlockQueries)),
        kept(memory.take(kTileKeys, kBlockQueries)) {}

  Row head_of(ConstTensor tensor, int64_t query) const {
    return Row(tensor, block.sequence * length + block.first + query) + block.head * size;
  }
  float* log_sums() const {
    return op.log_sums.data<float>() + (block.sequence * op.heads.query + block.head) * length +
           block.first;
  }

  // The block's rows of `tensor`. The rest is zero.
  void read_block(ConstTensor tensor, const BlockRows& to) const {
    for (int64_t i = 0; i < kBlockQueries; ++i) {
      prefetch(head_of(tensor, i + kBlockQueries).data(), size * size_of(tensor.type()));
      read_head(head_of(tensor, i), i < block.count ? size : 0, width, to.plain[i]);
    }
    transpose(to.plain, kBlockQueries, width, to.transposed);
    by.right(to.plain, kBlockQueries, width, to.plain);
    by.right(to.transposed, width, kBlockQueries, to.transposed);
  }

  // Transposes [width, kBlockQueries] into the block's rows, and overwrites `queries` as scratch.
  void write_block(Dense across, const float* factors, Tensor tensor) const {
    const Dense rows = queries.plain;
    transpose(across, size, kBlockQueries, rows);
    for (int64_t i = 0; i < block.count; ++i) {
      const Row to = head_of(tensor, i);
      for (const Part p : Parts{size}) to.set(p, load(rows[i] + p.at) * splat(factors[i]));
    }
  }

  void start(const QueryBlock& next) {
    if (next.group != block.group) read_group(next);
    block = next;
    read_block(op.qkv, queries);
    for (int64_t i = 0; i < kBlockQueries; ++i) {
      first_keys_[i] =
          float(plan.first_key(block.sequence, block.first + std::min(i, block.count - 1)));
      last_keys_[i] = float(block.first + i);
    }
    const float earliest = *std::min_element(first_keys_, first_keys_ + kBlockQueries);
    next_key_ = int64_t(earliest) / by.multiple() * by.multiple();
  }

  // Fills `scores` for the next keys, unscaled, with -inf where a query may not look. False at the
  // end.
  bool next_tile(KeyTile& tile) {
    const int64_t first = next_key_, end = round_up(block.first + block.count, by.multiple());
    if (first >= end) return false;
    tile = {first, std::min(kTileKeys, block.first - first), 0,
            round_up(block.count, kStripQueries)};
    if (first >= block.first) {  // On the diagonal, thin strips skip the queries before them.
      tile.first_query = (first - block.first) / kStripQueries * kStripQueries;
      tile.count = std::min(end, block.first + tile.first_query + kStripQueries) - first;
    }
    next_key_ += tile.count;

    // Strips of a later document, or whose window has passed, see none of the tile.
    const auto starts_of = [&](int64_t from, int64_t to) {
      return std::span(first_keys_).subspan(from, to - from);
    };
    while (tile.queries() > kStripQueries &&
           std::ranges::min(starts_of(tile.end_query - kStripQueries, tile.end_query)) >= next_key_)
      tile.end_query -= kStripQueries;

    by.multiply(keys.plain(first), queries.transposed.at(0, tile.first_query),
                scores.at(0, tile.first_query), {tile.count, tile.queries(), width}, false);
    if (op.soft_cap > 0) cap_scores(tile, op.soft_cap / scale, scores);
    if (op.key_bias) add_key_bias(tile);
    if (first >= block.first || first < std::ranges::max(starts_of(0, tile.end_query)))
      mask(tile, first_keys_, last_keys_, scores);
    if (op.dropout) draw_dropout(tile);
    return true;
  }

  // x for those of the block's queries from `i` on that come after a key, and 0 for the rest.
  Vec after(int64_t key, int64_t i, Vec x) const {
    return hn::IfThenElseZero(load(last_keys_ + i) > splat(float(key)), x);
  }

  const op::Attention& op;
  const AttentionWorkSplit& plan;
  const Multiplier by;
  const int64_t length, size;
  const int64_t width;  // The head size, with the zeros that the multiplier needs.
  const float scale;
  const GroupRows keys, values;
  const BlockRows queries;
  const Dense scores, kept;  // [kTileKeys, kBlockQueries]; `kept` is dropout's mask
  QueryBlock block{.group = -1};

 private:
  void read_group(const QueryBlock& next) const {
    const ConstTensor sequence = op.qkv.slice(next.sequence * length, length);
    const int64_t key_at = op.heads.query_width() + next.head / op.heads.group() * size;
    keys.read({sequence, key_at, size});
    values.read({sequence, key_at + op.heads.kv_width(), size});
  }

  void add_key_bias(const KeyTile& tile) const {
    const float* all = op.key_bias.data<float>() + block.head / op.heads.group();
    for (int64_t j = 0; j < std::min(tile.count, length - tile.first); ++j) {
      const Vec bias = splat(all[(block.sequence * length + tile.first + j) * op.heads.kv] / scale);
      for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes)
        store(load(scores[j] + i) + after(tile.first + j, i, bias), scores[j] + i);
    }
  }

  // 0 or 1. The results take dropout's scale at the end, so that bf16 does not round it.
  void draw_dropout(const KeyTile& tile) const {
    const Dropout dropout = op.dropout;
    const int64_t first_row = dropout.first_token + block.sequence * length + block.first;
    const uint32_t threshold = dropout.threshold();
    const RandomKey key = key_of(dropout);
    for (int64_t eight = tile.first / 8; eight * 8 < tile.first + tile.count; ++eight) {
      for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes) {
        const auto [words] = draw_lanes(key, splat_word(eight), hn::Iota(Words(), first_row + i),
                                        dropout.first_head + block.head);
#pragma GCC unroll 8
        for (int n = 0; n < 8; ++n) {
          const int64_t j = eight * 8 + n - tile.first;
          if (j < 0 || j >= tile.count) continue;
          const WordVec number =
              n % 2 ? hn::ShiftRight<16>(words[n / 2]) : hn::And(words[n / 2], splat_word(0xFFFF));
          store(dropout_factors(number, threshold, 1), kept[j] + i);
        }
      }
    }
  }

  float first_keys_[kBlockQueries] = {}, last_keys_[kBlockQueries] = {};
  int64_t next_key_ = 0;
};

// How many floats of scratch memory a thread's Worker takes.
template <typename WorkerThread, typename Operation>
int64_t scratch_floats(const Operation& op, const AttentionWorkSplit& plan) {
  ScratchMatrixAllocator counter;
  const WorkerThread worker(op, plan, counter);
  return counter.used();
}

}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
