// What attention's forward and backward passes share: one thread's view of a block of queries.
//
// Scores are held transposed, [key][query], so that a vector spans queries. The softmax then needs
// no sums across lanes, and keys and values enter every product in the order they are stored.
#if defined(MEGALITH_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEGALITH_ATTENTION_INL_H
#undef MEGALITH_ATTENTION_INL_H
#else
#define MEGALITH_ATTENTION_INL_H
#endif

#include "backend/cpu/attention_plan.h"
#include "backend/cpu/random-inl.h"
#include "backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileKeys = 96;
static_assert(kBlockQueries % kTileColumns == 0);

// Cuts matrices from a thread's scratch memory; with none, only counts.
class Carver {
 public:
  explicit Carver(float* memory = nullptr) : memory_{memory, 1} {}

  // Rows are padded to whole tiles, and by one cache line so that a column falls in many sets.
  Dense take(int64_t rows, int64_t columns) {
    const Dense matrix{memory_.at(used_, 0).data,
                       round_up(round_up(columns, kTileColumns), 16) + 16};
    used_ += rows * matrix.stride;
    return matrix;
  }
  int64_t used() const { return used_; }

 private:
  Dense memory_;
  int64_t used_ = 0;
};

struct Extent {
  int64_t rows, columns, depth;
};

// c = a·b, or c += a·b. Columns are rounded up to whole tiles.
inline void multiply(Strided a, Dense b, Dense c, Extent size, bool accumulate) {
  for (int64_t j = 0; j < size.columns; j += kTileColumns) {
    for (int64_t i = 0; i < size.rows; i += kTileRows) {
      const Dense out = c.at(i, j);
      multiply_tile({a.from_row(i), b.at(0, j), accumulate ? out : Dense(), out, size.depth},
                    size.rows - i);
    }
  }
}

inline void clear(Dense matrix, int64_t rows) {
  std::fill_n(matrix.data, rows * matrix.stride, 0.0F);
}

// Some keys, and the block's queries [first_query, end_query) that may see them.
struct KeyTile {
  int64_t first, count, first_query, end_query;

  int64_t queries() const { return end_query - first_query; }
};

// softmax(scores)·values for a block of queries, a tile of keys at a time.
class RunningSoftmax {
 public:
  RunningSoftmax(int64_t size, Carver& memory)
      : out(memory.take(size, kBlockQueries)), size_(size) {}

  // Spends the scores. `kept` is dropout's factor, if there is one.
  void add(const KeyTile& tile, Dense scores, Dense kept, Dense values) {
    for (int64_t i = tile.first_query; i < tile.end_query; i += 2 * kLanes) {
      soften(scores.at(0, i), kept.at(0, i), tile.count, i);
    }
    multiply(values.transposed(), scores.at(0, tile.first_query), out.at(0, tile.first_query),
             {size_, tile.queries(), tile.count}, true);
  }

  const Dense out;  // [size, kBlockQueries], still to be divided by `total`.
  float largest[kBlockQueries] = {}, total[kBlockQueries] = {};

 private:
  // Turns scores into odds against the largest score so far, and brings what has been summed to
  // the same base. Takes two vectors of queries from `first`, so that their chains overlap.
  void soften(Dense scores, Dense kept, int64_t keys, int64_t first) {
    const Dense sums = out.at(0, first);
    Vec most[] = {load(largest + first), load(largest + first + kLanes)};
    for (int64_t j = 0; j < keys; ++j) {
      most[0] = hn::Max(most[0], load(scores[j]));
      most[1] = hn::Max(most[1], load(scores[j] + kLanes));
    }
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      const int64_t i = v * kLanes;
      const Vec fade = exponential(load(largest + first + i) - most[v]);
      Vec sum = load(total + first + i) * fade;
      for (int64_t j = 0; j < keys; ++j) {
        const Vec odds = exponential(load(scores[j] + i) - most[v]);
        sum = sum + odds;
        store(kept.data ? odds * load(kept[j] + i) : odds, scores[j] + i);
      }
      for (int64_t c = 0, size = size_; c < size; ++c) store(load(sums[c] + i) * fade, sums[c] + i);
      store(most[v], largest + first + i);
      store(sum, total + first + i);
    }
  }

  int64_t size_;
};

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

class BlockScores {
 public:
  BlockScores(const op::Attention& op, const AttentionPlan& plan, Carver& memory)
      : op(op),
        plan(plan),
        length(op.visibility.sequence_length),
        size(op.heads.size),
        scale(1 / std::sqrt(float(size))),
        keys(memory.take(length, size)),
        values(memory.take(length, size)),
        queries(memory.take(kBlockQueries, size)),
        queries_across(memory.take(size, kBlockQueries)),
        scores(memory.take(kTileKeys, kBlockQueries)),
        kept(memory.take(kTileKeys, kBlockQueries)) {}

  Row head_of(ConstTensor tensor, int64_t query) const {
    return Row(tensor, block.sequence * length + block.first + query) + block.head * size;
  }
  float* log_sums() const {
    return op.log_sums.data<float>() + (block.sequence * op.heads.query + block.head) * length +
           block.first;
  }

  // The block's rows of `tensor`, times `factor`, both as rows and transposed. The rest is zero.
  void read_block(ConstTensor tensor, float factor, Dense rows, Dense across) const {
    clear(rows, kBlockQueries);
    for (int64_t i = 0; i < block.count; ++i) {
      const Row from = head_of(tensor, i);
      for (const Part p : Parts{size}) store(from[p] * splat(factor), rows[i] + p.at);
    }
    transpose(rows, kBlockQueries, size, across);
  }

  // The reverse, which spends `queries` as working space.
  void write_block(Dense across, const float* factors, Tensor tensor) const {
    transpose(across, size, kBlockQueries, queries);
    for (int64_t i = 0; i < block.count; ++i) {
      const Row to = head_of(tensor, i);
      for (const Part p : Parts{size}) to.set(p, load(queries[i] + p.at) * splat(factors[i]));
    }
  }

  void start(const QueryBlock& next) {
    if (next.group != block.group) read_group(next);
    block = next;
    read_block(op.qkv, scale, queries, queries_across);
    for (int64_t i = 0; i < kBlockQueries; ++i) {
      first_keys_[i] =
          float(plan.first_key(block.sequence, block.first + std::min(i, block.count - 1)));
      last_keys_[i] = float(block.first + i);
    }
    const auto [earliest, latest] = std::minmax_element(first_keys_, first_keys_ + kBlockQueries);
    next_key_ = int64_t(*earliest);
    seen_by_all_from_ = int64_t(*latest);
  }

  // Fills `scores` for the next keys, with -inf where a query may not look. False at the end.
  bool next_tile(KeyTile& tile) {
    const int64_t first = next_key_, end = block.first + block.count;
    if (first >= end) return false;
    tile = {first, std::min(kTileKeys, block.first - first), 0,
            round_up(block.count, kTileColumns)};
    if (first >= block.first) {  // On the diagonal, thin strips skip the queries before them.
      constexpr int64_t kStrip = std::max<int64_t>(16, kTileColumns);
      tile.first_query = (first - block.first) / kStrip * kStrip;
      tile.count = std::min(end, block.first + tile.first_query + kStrip) - first;
    }
    next_key_ += tile.count;
    multiply(keys.at(first, 0).plain(), queries_across.at(0, tile.first_query),
             scores.at(0, tile.first_query), {tile.count, tile.queries(), size}, false);
    if (first >= block.first || first < seen_by_all_from_)
      mask(tile, first_keys_, last_keys_, scores);
    if (op.dropout) draw_dropout(tile);
    return true;
  }

  const op::Attention& op;
  const AttentionPlan& plan;
  const int64_t length, size;
  const float scale;
  const Dense keys, values;             // [length, size], of the block's group
  const Dense queries, queries_across;  // [kBlockQueries, size] and its transpose, times `scale`
  const Dense scores, kept;             // [kTileKeys, kBlockQueries]; `kept` is dropout's factor
  QueryBlock block{.group = -1};

 private:
  void read_group(const QueryBlock& next) const {
    const int64_t key_at = op.heads.query_width() + next.head / op.heads.group() * size;
    for (int64_t t = 0; t < length; ++t) {
      const Row key = Row(op.qkv, next.sequence * length + t) + key_at;
      copy_row(key, size, Row(keys[t]));
      copy_row(key + op.heads.kv_width(), size, Row(values[t]));
    }
  }

  void draw_dropout(const KeyTile& tile) const {
    const Dropout dropout = op.dropout;
    const int64_t first_row = dropout.first_token + block.sequence * length + block.first;
    const uint32_t threshold = dropout.threshold();
    const float kept_scale = dropout.scale();
    for (int64_t eight = tile.first / 8; eight * 8 < tile.first + tile.count; ++eight) {
      for (int64_t i = tile.first_query; i < tile.end_query; i += kLanes) {
        const auto [words] =
            draw_lanes(dropout.key, splat_word(eight), hn::Iota(Words(), first_row + i),
                       dropout.first_head + block.head);
#pragma GCC unroll 8
        for (int n = 0; n < 8; ++n) {
          const int64_t j = eight * 8 + n - tile.first;
          if (j < 0 || j >= tile.count) continue;
          const WordVec number =
              n % 2 ? hn::ShiftRight<16>(words[n / 2]) : hn::And(words[n / 2], splat_word(0xFFFF));
          store(dropout_factors(number, threshold, kept_scale), kept[j] + i);
        }
      }
    }
  }

  float first_keys_[kBlockQueries] = {}, last_keys_[kBlockQueries] = {};
  int64_t next_key_ = 0, seen_by_all_from_ = 0;
};

// How many floats of scratch memory a thread's Worker takes.
template <typename Worker, typename Operation>
int64_t scratch_floats(const Operation& op, const AttentionPlan& plan) {
  Carver counter;
  const Worker worker(op, plan, counter);
  return counter.used();
}

}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
