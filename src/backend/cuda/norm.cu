// Norms, with a warp for each row, and the sums over tokens that give a gain or a bias its
// gradient.
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

struct Stats {
  float mean, rstd;
};

__device__ Parts lane_parts(int64_t width) { return {width, lane(), kWarp}; }

__device__ Vec8 normalised(Vec8 x, Stats stats) {
  return eight([&](int i) { return (x[i] - stats.mean) * stats.rstd; });
}

// Two passes, since the mean of squares less the squared mean cancels badly. The row is in cache.
template <typename Row>
__device__ Stats measure(NormKind kind, Row x, int64_t width, float epsilon) {
  float mean = 0, squares = 0;
  if (kind == NormKind::kLayer) {
    for (const Part p : lane_parts(width)) mean += sum_of(x[p]);
    mean = warp_sum(mean) / float(width);
  }
  for (const Part p : lane_parts(width)) {
    const Vec8 values = x[p];
    const Vec8 centred = eight([&](int i) { return i < p.count ? values[i] - mean : 0.0F; });
    squares += sum_of(centred * centred);
  }
  return {mean, 1 / sqrtf(warp_sum(squares) / float(width) + epsilon)};
}

template <typename Row>
__device__ Vec8 gain_at(const op::Gain& gain, Part p) {
  const Vec8 weight = gain.weight ? Row(gain.weight)[p] : Vec8{};
  return eight([&](int i) { return weight[i] + gain.offset; });
}

// With g = dy·gain and n the normalised x:  dx = (g - mean(g) - n·mean(g·n)) / deviation.
// RMSNorm has no mean(g) term. write(p, dx) gets the result. If the row `is_part` of what was
// normalised, `whole_along` is mean(g·n) over all of that.
template <typename Row, typename Write>
__device__ void row_backward(NormKind kind, Stats stats, Row x, const op::Gain& gain, Row dy,
                             int64_t width, bool is_part, float whole_along, const Write& write) {
  float mean = 0, along = 0;
  for (const Part p : lane_parts(width)) {
    const Vec8 g = dy[p] * gain_at<Row>(gain, p);
    mean += sum_of(g);
    along += sum_of(g * normalised(x[p], stats));
  }
  mean = kind == NormKind::kLayer ? warp_sum(mean) / float(width) : 0;
  along = is_part ? whole_along : warp_sum(along) / float(width);
  for (const Part p : lane_parts(width)) {
    const Vec8 g = dy[p] * gain_at<Row>(gain, p), n = normalised(x[p], stats);
    write(p, eight([&](int i) { return (g[i] - mean - n[i] * along) * stats.rstd; }));
  }
}

template <typename Row>
__global__ void norm(const op::Norm op) {
  const int64_t row = global_warp(), width = op.x.columns();
  if (row >= op.x.rows()) return;
  if (op.branch) {  // A lane later reads only what it wrote itself.
    const op::DropoutAdd add{op.branch, op.dropout, op.x, op.sum};
    for (const Part p : lane_parts(width)) dropout_add_part<Row>(add, row, p);
  }
  const Row x = op.branch ? Row(op.sum, row) : Row(op.x, row);
  const Stats stats = measure(op.kind, x, width, op.epsilon);
  if (lane() == 0) reinterpret_cast<Stats*>(op.stats.address())[row] = stats;
  for (const Part p : lane_parts(width)) {
    const Vec8 y = normalised(x[p], stats) * gain_at<Row>({op.gain, op.gain_offset}, p);
    Row(op.y, row).set(p, op.bias ? y + Row(op.bias)[p] : y);
  }
}

template <typename Row>
__global__ void norm_backward(const op::NormBackward op) {
  const int64_t row = global_warp();
  if (row >= op.x.rows()) return;
  const Stats stats = reinterpret_cast<const Stats*>(op.stats.address())[row];
  row_backward(op.kind, stats, Row(op.x, row), {op.gain, op.gain_offset}, Row(op.dy, row),
               op.x.columns(), /*is_part=*/false, 0, [&](Part p, Vec8 dx) {
                 Row(op.dx, row).set(p, op.d_residual ? Row(op.d_residual, row)[p] + dx : dx);
               });
}

// The next three have a warp for each head of each token.
template <typename Row>
__global__ void head_dot(const op::HeadDot op) {
  if (global_warp() >= op.a.total()) return;
  const Row a = head_of<Row>(op.a, global_warp()), b = head_of<Row>(op.b, global_warp());
  float sum = 0;
  for (const Part p : lane_parts(op.a.size)) sum += sum_of(a[p] * b[p] * gain_at<Row>(op.gain, p));
  sum = warp_sum(sum);
  if (lane() == 0) float_at(op.sums, global_warp()) = sum;
}

template <typename Row>
__device__ Stats measure(const op::HeadNorm& op, int64_t head) {
  if (!op.squares) return measure(NormKind::kRms, head_of<Row>(op.x, head), op.x.size, op.epsilon);
  return {0, 1 / sqrtf(float_at(op.squares, head) / float(op.parts * op.x.size) + op.epsilon)};
}

template <typename Row>
__global__ void head_norm(const op::HeadNorm op) {
  if (global_warp() >= op.x.total()) return;
  const Row x = head_of<Row>(op.x, global_warp()), y = head_of<Row>(op.y, global_warp());
  const Stats stats = measure<Row>(op, global_warp());
  for (const Part p : lane_parts(op.x.size))
    y.set(p, normalised(x[p], stats) * gain_at<Row>(op.gain, p));
}

// The gain's gradient needs dy and the statistics, and dx may overwrite dy. So for that gradient
// this runs twice, and the first time only fills `kept`.
template <typename Row>
__global__ void head_norm_backward(const op::HeadNormBackward back, Stats* kept) {
  const op::HeadNorm& op = back.forward;
  const int64_t head = global_warp();
  if (head >= op.x.total()) return;
  const Stats stats = measure<Row>(op, head);
  if (kept) {
    if (lane() == 0) kept[head] = stats;
    return;
  }
  const Row dx = head_of<Row>(back.dx, head);
  const float along =
      op.squares ? float_at(back.dots, head) * stats.rstd / float(op.parts * op.x.size) : 0;
  row_backward(NormKind::kRms, stats, head_of<Row>(op.x, head), op.gain,
               head_of<Row>(back.dy(), head), op.x.size, bool(op.squares), along,
               [&](Part p, Vec8 values) { dx.set(p, back.accumulate ? dx[p] + values : values); });
}

// Sums over all heads of dy ∘ the normalised x, and of dy itself.
struct Columns {
  ConstHeadColumns dy, x;  // x is optional.
  const Stats* stats;
  Tensor weighted, plain;  // += [width] fp32. Each is optional.
  int64_t width = dy.size;

  constexpr int64_t rows() const { return dy.total(); }
  constexpr int64_t tiles() const { return ceil_div(width, 8 * kWarp); }
  constexpr int64_t bands() const { return rows() > 256 * 64 ? 256 : ceil_div(rows(), 64); }
  constexpr int64_t partial_bytes() const { return 2 * bands() * width * int64_t{sizeof(float)}; }
};

// A block sums one band of rows over 256 columns, into partials: [2, bands, width].
template <typename Row>
__global__ void sum_bands(const Columns c, float* partials) {
  __shared__ float of_warps[2][kBlockWarps][8 * kWarp];
  const int64_t tile = blockIdx.x % c.tiles(), band = blockIdx.x / c.tiles();
  const Parts mine{c.width, tile * kWarp + lane()};
  Vec8 weighted{}, plain{};
  for (int64_t i = band * kBlockWarps + warp_in_block(); i < c.rows() && !mine.empty();
       i += c.bands() * kBlockWarps) {
    const Vec8 dy = head_of<Row>(c.dy, i)[*mine];
    plain = plain + dy;
    if (c.x) weighted = weighted + dy * normalised(head_of<Row>(c.x, i)[*mine], c.stats[i]);
  }
  for (int i = 0; i < 8; ++i) {
    of_warps[0][warp_in_block()][8 * lane() + i] = weighted[i];
    of_warps[1][warp_in_block()][8 * lane() + i] = plain[i];
  }
  __syncthreads();
  const int64_t column = tile * 8 * kWarp + threadIdx.x;
  for (int kind = 0; kind < 2 && column < c.width; ++kind) {
    float sum = 0;
    for (int warp = 0; warp < kBlockWarps; ++warp) sum += of_warps[kind][warp][threadIdx.x];
    partials[(kind * c.bands() + band) * c.width + column] = sum;
  }
}

__global__ void add_bands(const Columns c, const float* partials) {
  const int64_t kind = global_thread() / c.width, column = global_thread() % c.width;
  const Tensor total = kind == 0 ? c.weighted : c.plain;
  if (kind > 1 || !total) return;
  float sum = 0;
  for (int64_t band = 0; band < c.bands(); ++band)
    sum += partials[(kind * c.bands() + band) * c.width + column];
  float_at(total, column) += sum;
}

template <typename Row>
void sum_columns(const Columns& columns, void* partials, Stream& stream) {
  static_assert(kBlock == 8 * kWarp);
  launch(stream, sum_bands<Row>, {columns.tiles() * columns.bands()}, columns,
         static_cast<float*>(partials));
  launch(stream, add_bands, {ceil_div(2 * columns.width, kBlock)}, columns,
         static_cast<float*>(partials));
}

}  // namespace

void execute(const op::ColumnSum& op, Stream& stream) {
  const Columns columns{.dy = op.x, .plain = op.sums};
  with_rows(op.x.type(), aligned({columns.width}, {op.x}), [&]<typename Row>() {
    sum_columns<Row>(columns, stream.scratch(columns.partial_bytes()), stream);
  });
}

void execute(const op::Norm& op, Stream& stream) {
  const bool whole = aligned({op.x.columns()}, {op.x, op.branch, op.sum, op.gain, op.bias, op.y});
  with_rows(op.x.type(), whole,
            [&]<typename Row>() { launch(stream, norm<Row>, grid_for_warps(op.x.rows()), op); });
}

void execute(const op::NormBackward& op, Stream& stream) {
  const Columns columns{op.dy, op.x, op.stats.data<Stats>(), op.d_gain, op.d_bias};
  const bool whole = aligned({columns.width}, {op.x, op.gain, op.dy, op.d_residual, op.dx});
  with_rows(op.x.type(), whole, [&]<typename Row>() {
    if (op.d_gain) sum_columns<Row>(columns, stream.scratch(columns.partial_bytes()), stream);
    launch(stream, norm_backward<Row>, grid_for_warps(op.x.rows()), op);
  });
}

void execute(const op::HeadDot& op, Stream& stream) {
  with_rows(
      op.a.matrix.type(), aligned({op.a, op.b}) && aligned({}, {op.gain.weight}),
      [&]<typename Row>() { launch(stream, head_dot<Row>, grid_for_warps(op.a.total()), op); });
}

void execute(const op::HeadNorm& op, Stream& stream) {
  with_rows(
      op.x.matrix.type(), aligned({op.x, op.y}) && aligned({}, {op.gain.weight}),
      [&]<typename Row>() { launch(stream, head_norm<Row>, grid_for_warps(op.x.total()), op); });
}

void execute(const op::HeadNormBackward& back, Stream& stream) {
  const op::HeadNorm& op = back.forward;
  const Grid grid = grid_for_warps(op.x.total());
  with_rows(op.x.matrix.type(), aligned({op.x, op.y, back.dx}) && aligned({}, {op.gain.weight}),
            [&]<typename Row>() {
              if (back.d_gain) {
                Columns columns{.dy = back.dy(), .x = op.x, .weighted = back.d_gain};
                auto* stats = static_cast<Stats*>(stream.scratch(
                    op.x.total() * int64_t{sizeof(Stats)} + columns.partial_bytes()));
                columns.stats = stats;
                launch(stream, head_norm_backward<Row>, grid, back, stats);
                sum_columns<Row>(columns, stats + op.x.total(), stream);
              }
              launch(stream, head_norm_backward<Row>, grid, back, static_cast<Stats*>(nullptr));
            });
}

}  // namespace megalith::cuda
