// Matrix products. The operands are copied, widened to fp32, into the order in which the tile
// kernel reads them:
//
//   a slab of a    streams from the shared cache; if transposed, it is packed a band at a time;
//   a block of b   is packed by the one thread that uses it, and stays in that core's L2;
//   a panel of a   (six rows of the slab) stays in L1 while it meets every column of the block.
//
// Threads share out c, so they meet once a slab. Each element's sum runs in an order that depends
// on the shape alone: its bits do not change with the thread count.
#include "backend/cpu/kernels.h"
#include "backend/cpu/product_tasks.h"

#define HWY_TARGET_INCLUDE "backend/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kDepth = 384;  // Of a panel and a block.
// About half of an L2 cache, which is 1 MiB or more beside AVX-512.
constexpr int64_t kBlockColumns = kLanes == 16 ? 384 : 144;
constexpr int64_t kSlabRows = 2112;
constexpr int64_t kBandPanels = 8, kBandRows = kBandPanels * kTileRows;  // Three cache lines.
constexpr int64_t kThreadFloats = (kBlockColumns + kBandRows) * kDepth;  // A block, then a band.
// A 16-bit c has its sums in an fp32 buffer, which this bounds.
constexpr int64_t kSumColumns = 2304;
static_assert(kBlockColumns % kTileColumns == 0);

// Packing reads short runs from far-apart rows, which no hardware prefetcher follows.
HWY_INLINE void prefetch_later_run(ConstSubmatrix matrix, int64_t row, Run columns) {
  constexpr int64_t kAhead = 12;
  if (row + kAhead >= matrix.rows()) return;
  const auto* run = static_cast<const char*>((Row(matrix, row + kAhead) + columns.first).data());
  const int64_t bytes = columns.count * size_of(matrix.type());
  for (int64_t at = 0; at < bytes; at += 64) prefetch(run + at);
}

// Rows of a transposed a, as panels of [k][kTileRows].
void pack_band(const op::MatMul& op, Run rows, Run depth, float* band) {
  const bool is_ready = op.a.type() == DType::kF32 && rows.count == kBandRows;
  float widened[kBandRows] = {};
  for (int64_t k = 0; k < depth.count; ++k) {
    prefetch_later_run(op.a, depth.first + k, {rows.first, rows.count});
    const Row run = Row(op.a, depth.first + k) + rows.first;
    if (!is_ready) copy_row(run, rows.count, Row(widened));
    const float* line = is_ready ? static_cast<const float*>(run.data()) : widened;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kBandRows; i += kTileRows) {
      std::memcpy(band + i * depth.count + k * kTileRows, line + i, sizeof(float) * kTileRows);
    }
  }
}

// Columns of b, as [k][kTileColumns] for each tile's worth, with zeros past the last.
void pack_block(const op::MatMul& op, Run columns, Run depth, float* block) {
  if (const int64_t ragged = columns.count % kTileColumns) {
    std::fill_n(block + (columns.count - ragged) * depth.count, kTileColumns * depth.count, 0.0F);
  }
  if (!op.transpose_b) {
    for (int64_t k = 0; k < depth.count; ++k) {
      prefetch_later_run(op.b, depth.first + k, columns);
      const Row from = Row(op.b, depth.first + k) + columns.first;
      for (const Part p : Parts{columns.count}) {
        const int64_t within = p.at % kTileColumns;
        store(from[p], block + (p.at - within) * depth.count + k * kTileColumns + within);
      }
    }
    return;
  }
  HWY_ALIGN float widened[4 * kDepth];
  for (int64_t j = 0; j < columns.count; j += 4) {
    const int64_t count = std::min<int64_t>(4, columns.count - j);
    for (int64_t i = 0; i < count; ++i) {
      prefetch_later_run(op.b, columns.first + j + i, depth);
      copy_row(Row(op.b, columns.first + j + i) + depth.first, depth.count,
               Row(widened + i * kDepth));
    }
    for (int64_t i = 0; i < count; i += std::min<int64_t>(4, kTileColumns)) {
      const int64_t within = (j + i) % kTileColumns;
      transpose({widened + i * kDepth, kDepth}, std::min(count - i, kTileColumns), depth.count,
                {block + (j + i - within) * depth.count + within, kTileColumns});
    }
  }
}

// What the next panel will be made from: `rows` runs of `bytes`.
struct NextPanel {
  const char* data;
  int64_t rows, stride, bytes;
};

// One panel against one block: c = a·b + addend over `columns` columns. Meanwhile the next
// panel is fetched, a share with each tile.
void multiply_panel(TileProduct t, int64_t rows, int64_t columns, NextPanel next) {
  const int64_t share = round_up(ceil_div(next.bytes, ceil_div(columns, kTileColumns)), 64);
  for (int64_t fetched = 0; columns >= kTileColumns; columns -= kTileColumns) {
    for (const int64_t end = std::min(fetched + share, next.bytes); fetched < end; fetched += 64) {
      for (int i = 0; i < next.rows; ++i) prefetch(next.data + i * next.stride + fetched);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int j = 0; j < kTileColumns; j += 16) prefetch(t.c[i] + j);
    }
    multiply_tile(t, rows);
    t.b = t.b.at(t.depth, 0);
    t.addend = t.addend.at(0, kTileColumns);
    t.c = t.c.at(0, kTileColumns);
  }
  if (columns == 0) return;
  HWY_ALIGN float tile[kTileRows * kTileColumns];
  multiply_tile({t.a, t.b, {}, {tile, kTileColumns}, t.depth}, rows);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      t.c[i][j] = tile[i * kTileColumns + j] + (t.addend.data ? t.addend[i][j] : 0);
    }
  }
}

struct Panel {
  Strided values;
  NextPanel next;
};

// The `index`th of `all`, asked for in order. Plain fp32 rows are panels as they lie. Others are
// copied into `room` for each block anew, which costs less than a round trip through the shared
// cache.
Panel panel_of(const op::MatMul& op, Run all, int64_t index, Run depth, float* room) {
  if (op.transpose_a) {
    const int64_t within = index % kBandPanels;
    if (within == 0) pack_band(op, all.piece(index / kBandPanels, kBandRows), depth, room);
    return {{room + within * kTileRows * depth.count, 1, kTileRows}};
  }
  const Run rows = all.piece(index, kTileRows);
  const auto run = [&](int64_t i) HWY_ATTR { return Row(op.a, rows.first + i) + depth.first; };
  const int64_t element = size_of(op.a.type());
  const NextPanel next{static_cast<const char*>(run(kTileRows).data()), kTileRows,
                       op.a.stride() * element, depth.count * element};
  if (op.a.type() == DType::kF32)
    return {{static_cast<float*>(run(0).data()), op.a.stride(), 1}, next};
  for (int64_t i = 0; i < rows.count; ++i) copy_row(run(i), depth.count, Row(room + i * kDepth));
  return {{room, kDepth, 1}, next};
}

// `sums` is [rows, columns]: c itself, if that is fp32.
void multiply_block(const op::MatMul& op, Run rows, Run columns, Dense sums, float* block) {
  const bool narrows = op.c.type() != DType::kF32 || op.scale != 1 || op.residual;
  const Run k{0, op.depth()};
  const int64_t step = even_piece(k.count, kDepth, 16);
  HWY_ALIGN float bias[kBlockColumns];
  if (op.bias) copy_row(Row(op.bias) + columns.first, columns.count, Row(bias));

  for (int64_t level = 0; level < k.pieces(step); ++level) {
    const Run depth = k.piece(level, step);
    const bool fresh = level == 0 && (narrows || !op.accumulate);
    const bool last = level + 1 == k.pieces(step);
    pack_block(op, columns, depth, block);

    for (int64_t index = 0; index < rows.pieces(kTileRows); ++index) {
      const Run mine = rows.piece(index, kTileRows);
      const Panel panel = panel_of(op, rows, index, depth, block + kBlockColumns * kDepth);
      const Dense c = sums.at(index * kTileRows, 0);
      multiply_panel({.a = panel.values,
                      .b = {block, kTileColumns},
                      .addend = fresh ? Dense{op.bias && !narrows ? bias : nullptr, 0} : c,
                      .c = c,
                      .depth = depth.count},
                     mine.count, columns.count, panel.next);
      for (int64_t i = 0; narrows && last && i < mine.count; ++i) {
        store_sums(op, mine.first + i, columns.first, columns.count, c[i]);
      }
    }
  }
}

void matmul(const op::MatMul& op, Team& team) {
  if (has_few_rows(op)) return execute(FewRows{op}, team);

  const Run m{0, op.c.rows()}, n{0, op.width()};
  const bool narrows = op.c.type() != DType::kF32 || op.scale != 1 || op.residual;
  const int64_t height = even_piece(m.count, kSlabRows, kTileRows);
  const int64_t width = narrows ? even_piece(n.count, kSumColumns, kTileColumns) : n.count;
  float* scratch = team.scratch(team.size() * kThreadFloats + (narrows ? height * width : 0));
  Blocking blocking{kTileRows, kTileColumns, kBlockColumns};
  if (op.transpose_a) blocking.least_columns = kBlockColumns / 2;  // Each block packs a again.

  for (int64_t i = 0; i < m.pieces(height); ++i) {
    const Dense sums =
        narrows ? Dense{scratch + team.size() * kThreadFloats, width}
                : Dense{reinterpret_cast<float*>(op.c.address()), op.c.stride()}.at(i * height, 0);
    for (int64_t j = 0; j < n.pieces(width); ++j) {
      const ProductTasks tasks(m.piece(i, height), n.piece(j, width), blocking, team.size());
      team.for_each(tasks.count(), [&](int64_t index, int thread) HWY_ATTR {
        const auto [rows, columns] = tasks[index];
        multiply_block(op, rows, columns,
                       sums.at(rows.first - i * height, columns.first - j * width),
                       scratch + thread * kThreadFloats);
      });
    }
  }
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::MatMul, matmul)
}  // namespace megalith::cpu
#endif
