// Casts to FP8. A block of threads takes a tile of 128 x 128 elements, reads it once, and writes it
// as it is and transposed. Each thread holds a square of 8 x 8.
#include "backend/cuda/fp8.cuh"

namespace megalith::cuda {
namespace {

constexpr int kSquares = kScaleBlock / 8;  // Along each side of a tile.
static_assert(kSquares * kSquares == kBlock);

Grid grid_for_tiles(ConstTensor x) {
  return {ceil_div(x.rows(), kScaleBlock) * ceil_div(x.columns(), kScaleBlock)};
}

// This thread's square. Half a warp lies along a row, so its accesses are contiguous.
struct Square {
  __device__ explicit Square(ConstTensor x)
      : down(int(threadIdx.x) / kSquares), across(int(threadIdx.x) % kSquares) {
    const auto tiles = unsigned(ceil_div(x.columns(), kScaleBlock));
    tile_row = blockIdx.x / tiles * kScaleBlock;
    tile_column = blockIdx.x % tiles * kScaleBlock;
    inside = row() < x.rows() && column() < x.columns();
  }
  __device__ int64_t row() const { return tile_row + int64_t{8} * down; }
  __device__ int64_t column() const { return tile_column + int64_t{8} * across; }

  int down, across;
  int64_t tile_row, tile_column;
  bool inside;
};

// Returns the largest magnitude. A square outside the matrix holds zeros.
template <typename Row>
__device__ __forceinline__ float load_square(ConstTensor x, const Square& at, Vec8 (&rows)[8]) {
  float amax = 0;
  for (int i = 0; i < 8; ++i) {
    rows[i] = at.inside ? Row(x, at.row() + i)[{at.column(), 8}] : Vec8{};
    amax = amax_of(rows[i], amax);
  }
  return amax;
}

// Each thread transposes its square. The threads then change places through shared memory, so that
// their writes are contiguous too. The odd length of its rows spreads them over the banks.
__device__ __forceinline__ void store_transposed(const Codes (&rows)[8], const Square& at,
                                                 Tensor to) {
  __shared__ Codes columns[8][kSquares][kSquares + 1];
  for (int j = 0; j < 8; ++j) {
    Codes column = 0;
    for (int i = 0; i < 8; ++i) column |= (rows[i] >> 8 * j & 0xFF) << 8 * i;
    columns[j][at.across][at.down] = column;
  }
  __syncthreads();
  const int64_t row = at.tile_column + int64_t{8} * at.down;
  const int64_t column = at.tile_row + int64_t{8} * at.across;
  if (row >= to.rows() || column >= to.columns()) return;
  for (int j = 0; j < 8; ++j) codes_at(to, row + j, column) = columns[j][at.down][at.across];
}

__device__ void store_scale(const Scaled& to, int64_t row, int64_t column, float scale) {
  to.set_scale(&float_at(to.scales), row, column, scale);
}

template <typename Row>
__global__ void amax_tiles(const op::Amax op, const ConstScaled layout) {
  const Square at(op.x);
  Vec8 rows[8];
  const float amax = load_square<Row>(op.x, at, rows);
  raise_amax(float_at(op.amax, layout.scale_index(at.tile_row, at.tile_column)), amax);
}

// An op::Quantize without its prologue, which a kernel need not copy.
struct Cast {
  ConstScaled x;  // With the given amax in place of scales.
  Scaled out, transposed;
  Tensor seen;
  DType type;
};

// Tensor scaling and block scaling, which have one multiplier for the tile.
template <typename Row>
__global__ void quantize_tiles(const Cast op) {
  const Square at(op.x.values);
  Vec8 rows[8];
  const float own = load_square<Row>(op.x.values, at, rows);
  if (op.seen) raise_amax(float_at(op.seen), own);
  const float amax = op.x.scales
                         ? float_at(op.x.scales, op.x.scale_index(at.tile_row, at.tile_column))
                         : block_max(own);
  const float multiplier = fp8_multiplier(amax, op.type, op.x.scaling);
  if (threadIdx.x == 0 && (op.x.scaling == Scaling::kBlock || blockIdx.x == 0)) {
    if (op.out) store_scale(op.out, at.tile_row, at.tile_column, 1 / multiplier);
    if (op.transposed) store_scale(op.transposed, at.tile_column, at.tile_row, 1 / multiplier);
  }

  Codes codes[8];
  for (int i = 0; i < 8; ++i) {
    codes[i] = encode(rows[i], all_eight(multiplier), op.type);
    if (op.out && at.inside) codes_at(op.out.values, at.row() + i, at.column()) = codes[i];
  }
  if (op.transposed) store_transposed(codes, at, op.transposed.values);
}

// Vector scaling. The first 128 threads each finish a row's amax, and the others a column's.
template <typename Row>
__global__ void quantize_vectors(const Cast op) {
  __shared__ float partial[2][kSquares][kScaleBlock + 1], multipliers[2][kScaleBlock];
  const Square at(op.x.values);
  Vec8 rows[8];
  load_square<Row>(op.x.values, at, rows);
  for (int i = 0; i < 8; ++i) {
    partial[0][at.across][8 * at.down + i] = amax_of(rows[i]);
    partial[1][at.down][8 * at.across + i] = amax_of(eight([&](int k) { return rows[k][i]; }));
  }
  __syncthreads();

  const int side = int(threadIdx.x / kScaleBlock), line = int(threadIdx.x % kScaleBlock);
  float amax = 0;
  for (int k = 0; k < kSquares; ++k) amax = fmaxf(amax, partial[side][k][line]);
  const float multiplier = fp8_multiplier(amax, op.type, Scaling::kVector);
  multipliers[side][line] = multiplier;
  const auto store = [&](const Scaled& to, int64_t row, int64_t column) {
    if (to && row < to.values.rows()) store_scale(to, row, column, 1 / multiplier);
  };
  if (side == 0) store(op.out, at.tile_row + line, at.tile_column);
  if (side == 1) store(op.transposed, at.tile_column + line, at.tile_row);
  __syncthreads();

  for (int i = 0; i < 8; ++i) {
    if (!op.out || !at.inside) continue;
    codes_at(op.out.values, at.row() + i, at.column()) =
        encode(rows[i], all_eight(multipliers[0][8 * at.down + i]), op.type);
  }
  if (!op.transposed) return;
  const Vec8 by_column = eight([&](int j) { return multipliers[1][8 * at.across + j]; });
  Codes codes[8];
  for (int i = 0; i < 8; ++i) codes[i] = encode(rows[i], by_column, op.type);
  store_transposed(codes, at, op.transposed.values);
}

__global__ void transpose_tiles(const op::Transpose op) {
  const Square at(op.x.values);
  Codes codes[8];
  for (int i = 0; i < 8; ++i)
    codes[i] = at.inside ? codes_at(op.x.values, at.row() + i, at.column()) : 0;
  if (threadIdx.x == 0 && (op.x.scaling == Scaling::kBlock || blockIdx.x == 0)) {
    store_scale(op.out, at.tile_column, at.tile_row,
                float_at(op.x.scales, op.x.scale_index(at.tile_row, at.tile_column)));
  }
  store_transposed(codes, at, op.out.values);
}

__global__ void update_amax(const op::UpdateAmax op) {
  if (global_thread() >= op.seen.size()) return;
  op.update(global_thread(), &float_at(op.seen), &float_at(op.history), &float_at(op.amax));
}

}  // namespace

void execute(const op::Amax& op, Stream& stream) {
  const ConstScaled layout(op.x, op.amax, op.by_blocks() ? Scaling::kBlock : Scaling::kTensor);
  with_aligned_rows(op.x.type(), [&]<typename Row>() {
    launch(stream, amax_tiles<Row>, grid_for_tiles(op.x), op, layout);
  });
}

void execute(const op::Quantize& op, Stream& stream) {
  if (op.activation || op.activation_backward) return activate_and_quantize(op, stream);
  const Cast cast{{op.x, op.amax, op.scaling()}, op.out, op.transposed, op.seen, op.type()};
  with_aligned_rows(op.x.type(), [&]<typename Row>() {
    launch(stream, op.scaling() == Scaling::kVector ? quantize_vectors<Row> : quantize_tiles<Row>,
           grid_for_tiles(op.x), cast);
  });
}

void execute(const op::Transpose& op, Stream& stream) {
  launch(stream, transpose_tiles, grid_for_tiles(op.x.values), op);
}

void execute(const op::UpdateAmax& op, Stream& stream) {
  launch(stream, update_amax, {ceil_div(op.seen.size(), kBlock)}, op);
}

}  // namespace megalith::cuda
