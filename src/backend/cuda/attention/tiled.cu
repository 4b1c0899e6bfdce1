// Attention for all that cuDNN does not take, with heads of any size. It is FlashAttention's loop
// over tiles of queries and keys, with cuBLASLt for the matmuls and one kernel between them. So it
// uses tensor cores, holds one tile of scores at a time, and is deterministic.
#include "backend/attention_tiles.h"
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

// The sequence, token and head of a row of the tiled buffers, which hold `group` heads for each key
// head.
struct TiledRow {
  __device__ TiledRow(const op::Attention& op, const Tiling& tiling, int64_t group, int64_t row) {
    const int64_t length = op.attention_mask.sequence_length, matrix = row / group / tiling.length;
    sequence = matrix / op.heads.kv;
    position = row / group % tiling.length;
    token = sequence * length + position;
    head = matrix % op.heads.kv * group + row % group;
    log_sum = (sequence * op.heads.query + head) * length + position;
    is_padding = position >= length;
  }

  int64_t sequence, position, token, head, log_sum;
  bool is_padding;
};

// Some heads of each token's row, from `column` on, and their tiled form.
struct HeadCopy {
  ConstTensor rows;
  int64_t column;
  Tensor tiled;
};

template <typename Row>
__global__ void split_heads(const op::Attention op, Tiling tiling, HeadCopy copy) {
  const ThreadPart p = thread_part(tiling.size);
  if (p.row >= copy.tiled.rows()) return;
  const TiledRow r(op, tiling, copy.tiled.rows() / tiling.key_rows(), p.row);
  Vec8 values{};
  if (!r.is_padding) {
    const Row head = Row(copy.rows, r.token) + copy.column + r.head * op.heads.size;
    values = head[*Parts{op.heads.size, p.part.at / 8}];
  }
  Row(copy.tiled, p.row).set(p.part, values);
}

// Copies from the tiled fp32 form back to rows. Given the forward pass's stats, it also finishes
// the softmax.
template <typename Row>
__global__ void join_heads(const op::Attention op, Tiling tiling, HeadCopy copy, Tensor stats) {
  const ThreadPart p = thread_part(op.heads.size);
  if (p.row >= copy.tiled.rows()) return;
  const TiledRow r(op, tiling, copy.tiled.rows() / tiling.key_rows(), p.row);
  if (r.is_padding) return;
  const float total = stats ? float_at(stats, 2 * p.row + 1) : 1;
  (Row(copy.rows, r.token) + copy.column + r.head * op.heads.size)
      .set(p.part, typename Row::Floats(copy.tiled, p.row)[p.part] * (1 / total));
  if (stats && p.part.at == 0)
    float_at(op.log_sums, r.log_sum) = float_at(stats, 2 * p.row) + logf(total);
}

struct TilePair {
  int64_t first_query, first_key;
};

// One query's row of a tile of scores.
class ScoreRow {
 public:
  __device__ ScoreRow(const op::Attention& op, const TileBuffers& b, TilePair pair, int64_t row)
      : query(row_of_query(b.tiling, pair, row)),
        op_(op),
        owner_(op, b.tiling, b.tiling.group, query),
        products_(b.scores, row),
        first_key_(pair.first_key) {
    if (owner_.is_padding) return;
    const AttentionMask& v = op.attention_mask;
    const int64_t document = v.first_key ? id_at(v.first_key, owner_.token) : 0;
    const int64_t window = window_start(owner_.position, v.window);
    first_seen_ = (document > window ? document : window) - first_key_;
    last_seen_ = owner_.position - first_key_;
  }

  __device__ float scale() const { return 1 / sqrtf(float(op_.heads.size)); }

  // -inf for the keys that it does not see. Both passes take their scores from here.
  __device__ Vec8 scores(Part p) const {
    const Vec8 products = products_[p];
    return eight([&](int i) {
      return p.at + i >= first_seen_ && p.at + i <= last_seen_
                 ? soft_capped(products[i] * scale(), op_.soft_cap) + bias(p.at + i)
                 : -INFINITY;
    });
  }

  __device__ bool is_after(int64_t key) const { return key < last_seen_; }  // A key of the tile.

  __device__ Vec8 kept(Part p) const {
    if (!op_.dropout) return eight([](int) { return 1.0F; });
    return dropout_factors(op_.dropout, owner_.token, (first_key_ + p.at) / 8,
                           op_.dropout.first_head + owner_.head);
  }

  const int64_t query;  // Its row of the tiled queries.

 private:
  __device__ float bias(int64_t key) const {
    if (!op_.key_bias || !is_after(key)) return 0;
    const int64_t token = owner_.token - (last_seen_ - key);
    return float_at(op_.key_bias, token * op_.heads.kv + owner_.head / op_.heads.group());
  }

  __device__ static int64_t row_of_query(const Tiling& tiling, TilePair pair, int64_t row) {
    const int64_t rows = tiling.tile * tiling.group;
    return (row / rows * tiling.length + pair.first_query) * tiling.group + row % rows;
  }

  const op::Attention& op_;
  TiledRow owner_;
  RowOf<float, true> products_;
  int64_t first_key_, first_seen_ = 0, last_seen_ = -1;
};

__device__ Vec8 exp_below(Vec8 scores, float top) {
  return eight([&](int i) { return scores[i] > -INFINITY ? expf(scores[i] - top) : 0.0F; });
}

// One step of the online softmax, with a warp for each row. A total of 0 means no key so far.
template <typename Row>
__global__ void weigh_tile(const op::Attention op, const TileBuffers b, TilePair pair) {
  if (global_warp() >= b.scores.rows()) return;
  const ScoreRow row(op, b, pair, global_warp());
  const Parts own{b.tiling.tile, lane(), kWarp};
  const float old_total = float_at(b.stats, 2 * row.query + 1);
  const float before = old_total > 0 ? float_at(b.stats, 2 * row.query) : -INFINITY;

  float largest = before, total = 0;
  for (const Part p : own) {
    const Vec8 scores = row.scores(p);
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, scores[i]);
  }
  largest = warp_max(largest);
  for (const Part p : own) {
    const Vec8 odds = exp_below(row.scores(p), largest);
    total += sum_of(odds);
    Row(b.weights, global_warp()).set(p, odds * row.kept(p));
  }
  total = warp_sum(total);

  const float fade = old_total > 0 ? expf(before - largest) : 0;
  const RowOf<float, true> sums(b.query_sums, row.query);
  for (const Part p : Parts{b.tiling.size, lane(), kWarp}) sums.set(p, sums[p] * fade);
  if (lane() > 0) return;
  float_at(b.stats, 2 * row.query) = largest;
  float_at(b.stats, 2 * row.query + 1) = old_total * fade + total;
}

// A warp for each query.
template <typename Row>
__global__ void prepare_stats(const op::AttentionBackward back, const TileBuffers b) {
  const op::Attention& op = back.forward;
  if (global_warp() >= b.stats.rows()) return;
  const TiledRow r(op, b.tiling, b.tiling.group, global_warp());
  float mean = 0;
  if (!r.is_padding) {
    const int64_t column = r.head * op.heads.size;
    for (const Part p : Parts{op.heads.size, lane(), kWarp})
      mean += sum_of((Row(back.d_out, r.token) + column)[p] * (Row(op.out, r.token) + column)[p]);
    mean = warp_sum(mean);
  }
  if (lane() > 0) return;
  float_at(b.stats, 2 * global_warp()) = r.is_padding ? 0 : float_at(op.log_sums, r.log_sum);
  float_at(b.stats, 2 * global_warp() + 1) = mean;
}

template <typename Row>
__global__ void differentiate_tile(const op::Attention op, const TileBuffers b, TilePair pair) {
  const ThreadPart p = thread_part(b.tiling.tile);
  if (p.row >= b.scores.rows()) return;
  const ScoreRow row(op, b, pair, p.row);
  const Vec8 scores = row.scores(p.part),
             softmax = exp_below(scores, float_at(b.stats, 2 * row.query));
  const Vec8 kept = row.kept(p.part);
  const Vec8 d_softmax = RowOf<float, true>(b.d_weights, p.row)[p.part] * kept;
  const float mean = float_at(b.stats, 2 * row.query + 1);
  Row(b.weights, p.row).set(p.part, softmax * kept);
  const Vec8 d_scores = softmax * eight([&](int i) {
                          return (d_softmax[i] - mean) * soft_cap_slope(scores[i], op.soft_cap);
                        });
  Row(b.d_scores, p.row).set(p.part, d_scores * row.scale());
  if (!op.key_bias) return;
  RowOf<float, true>(b.d_weights, p.row).set(p.part, eight([&](int i) {
                                               return row.is_after(p.part.at + i) ? d_scores[i]
                                                                                  : 0.0F;
                                             }));
}

// Sums the columns that differentiate_tile left in d_weights, with a thread for each.
__global__ void add_bias_gradient(const op::AttentionBackward back, const TileBuffers b,
                                  int64_t first_key) {
  const int64_t tile = b.tiling.tile, rows = tile * b.tiling.group, heads = back.forward.heads.kv;
  const int64_t matrix = global_thread() / tile, column = global_thread() % tile;
  const int64_t length = back.forward.attention_mask.sequence_length;
  if (matrix >= b.tiling.batch || first_key + column >= length) return;
  float sum = 0;
  for (int64_t row = matrix * rows; row < (matrix + 1) * rows; ++row)
    sum += float_at(b.d_weights, row * tile + column);
  float_at(back.d_key_bias,
           (matrix / heads * length + first_key + column) * heads + matrix % heads) += sum;
}

// A tile of each matrix of a buffer's batch.
struct Tile {
  Tensor first;
  int64_t stride;  // In elements.
  bool transposed = false;

  Tile t() const { return {first, stride, true}; }
  // Tiles are multiples of 16 by 8 elements, so all are aligned as their buffer is.
  ColumnMajor layout() const {
    return {first.type(), first.columns(), first.rows(), first.columns(),
            transposed,   kAlignment,      stride};
  }
};

class TiledAttention {
 public:
  TiledAttention(const op::Attention& op, bool backward, GemmLibrary& cublaslt, Arena& arena,
                 Stream& stream)
      : op_(op), cublaslt_(cublaslt), stream_(stream), b_(op, backward, arena) {
    split({op.qkv, 0, b_.queries});
    split({op.qkv, key_column(), b_.keys});
    split({op.qkv, value_column(), b_.values});
    execute(op::Fill{b_.query_sums}, stream);
  }

  void forward() {
    execute(op::Fill{b_.stats}, stream_);
    for (const TilePair pair : visible_pairs()) {
      const auto [q, k] = pair;
      multiply(tile(b_.queries, q), tile(b_.keys, k).t(), whole(b_.scores));
      with_tile_rows([&]<typename Row>() {
        launch(stream_, weigh_tile<Row>, grid_for_warps(b_.scores.rows()), op_, b_, pair);
      });
      add_product(whole(b_.weights), tile(b_.values, k), tile(b_.query_sums, q));
    }
    join({op_.out, 0, b_.query_sums}, b_.stats);
  }

  void backward(const op::AttentionBackward& back) {
    split({back.d_out, 0, b_.d_out});
    execute(op::Fill{b_.d_keys}, stream_);
    execute(op::Fill{b_.d_values}, stream_);
    if (back.d_key_bias) execute(op::Fill{back.d_key_bias}, stream_);
    with_head_rows({op_.out, back.d_out}, [&]<typename Row>() {
      launch(stream_, prepare_stats<Row>, grid_for_warps(b_.stats.rows()), back, b_);
    });
    for (const TilePair pair : visible_pairs()) {
      const auto [q, k] = pair;
      multiply(tile(b_.queries, q), tile(b_.keys, k).t(), whole(b_.scores));
      multiply(tile(b_.d_out, q), tile(b_.values, k).t(), whole(b_.d_weights));
      with_tile_rows([&]<typename Row>() {
        launch(stream_, differentiate_tile<Row>, grid_for_parts(b_.scores.rows(), b_.tiling.tile),
               op_, b_, pair);
      });
      if (back.d_key_bias)
        launch(stream_, add_bias_gradient, {ceil_div(b_.tiling.batch * b_.tiling.tile, kBlock)},
               back, b_, k);
      add_product(whole(b_.d_scores), tile(b_.keys, k), tile(b_.query_sums, q));
      add_product(whole(b_.d_scores).t(), tile(b_.queries, q), tile(b_.d_keys, k));
      add_product(whole(b_.weights).t(), tile(b_.d_out, q), tile(b_.d_values, k));
    }
    join({back.d_qkv, 0, b_.query_sums});
    join({back.d_qkv, key_column(), b_.d_keys});
    join({back.d_qkv, value_column(), b_.d_values});
  }

 private:
  int64_t key_column() const { return op_.heads.query_width(); }
  int64_t value_column() const { return key_column() + op_.heads.kv_width(); }

  // The pairs of tiles in which some query sees some key. One pair is enough to build all the
  // plans.
  std::vector<TilePair> visible_pairs() const {
    if (stream_.preparing) return {{0, 0}};
    const AttentionMask& v = op_.attention_mask;
    const int64_t size = b_.tiling.tile;
    std::vector<TilePair> pairs;
    for (int64_t q = 0; q < v.sequence_length; q += size) {
      int64_t document = v.first_key ? q : 0;
      for (int64_t t = q; t < v.host_first_key.size(); t += v.sequence_length)
        document = std::min<int64_t>(document, v.host_first_key.host<int32_t>()[t]);
      const int64_t earliest = std::max(document, window_start(q, v.window));
      for (int64_t k = earliest / size * size; k <= q; k += size) pairs.push_back({q, k});
    }
    return pairs;
  }

  Tile whole(Tensor buffer) const {
    return {buffer.slice(0, buffer.rows() / b_.tiling.batch), buffer.size() / b_.tiling.batch};
  }
  Tile tile(Tensor buffer, int64_t first_token) const {
    const int64_t group = buffer.rows() / b_.tiling.key_rows();
    return {buffer.slice(first_token * group, b_.tiling.tile * group), whole(buffer).stride};
  }

  // To a column-major library, c = a·b is cᵀ = bᵀ·aᵀ.
  void multiply(Tile a, Tile b, Tile c, bool accumulate = false) {
    cublaslt_.run(
        {.layout = {b.layout(), a.layout(), c.layout(), c.layout(), int32_t(b_.tiling.batch)},
         .a = b.first.data<void>(),
         .b = a.first.data<void>(),
         .c = c.first.data<void>(),
         .d = c.first.data<void>(),
         .workspace = stream_.scratch(kGemmWorkspaceBytes),
         .beta = accumulate ? 1.0F : 0.0F},
        stream_);
  }
  void add_product(Tile a, Tile b, Tile c) { multiply(a, b, c, /*accumulate=*/true); }

  void with_tile_rows(const auto& visit) const {
    with_rows(op_.qkv.type(), /*is_aligned=*/true, visit);
  }
  void with_head_rows(std::initializer_list<ConstTensor> tensors, const auto& visit) const {
    with_rows(op_.qkv.type(), aligned({op_.heads.size}, tensors), visit);
  }

  void split(const HeadCopy& copy) {
    with_head_rows({copy.rows}, [&]<typename Row>() {
      launch(stream_, split_heads<Row>, grid_for_parts(copy.tiled.rows(), b_.tiling.size), op_,
             b_.tiling, copy);
    });
  }
  void join(const HeadCopy& copy, Tensor stats = {}) {
    with_head_rows({copy.rows}, [&]<typename Row>() {
      launch(stream_, join_heads<Row>, grid_for_parts(copy.tiled.rows(), op_.heads.size), op_,
             b_.tiling, copy, stats);
    });
  }

  const op::Attention& op_;
  GemmLibrary& cublaslt_;
  Stream& stream_;
  const TileBuffers b_;
};

}  // namespace

void attend_in_tiles(const op::Attention& op, GemmLibrary& cublaslt, Arena& arena, Stream& stream) {
  TiledAttention(op, /*backward=*/false, cublaslt, arena, stream).forward();
}

void attend_in_tiles(const op::AttentionBackward& op, GemmLibrary& cublaslt, Arena& arena,
                     Stream& stream) {
  TiledAttention(op.forward, /*backward=*/true, cublaslt, arena, stream).backward(op);
}

}  // namespace megalith::cuda
