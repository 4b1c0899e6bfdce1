// Matrix products. The operands are copied, widened to fp32, into the order in which the tile
// kernel reads them:
//
//   a slab of a    is packed, if transposed, by all threads, and streams from the shared cache;
//   a block of b   is packed by the one thread that uses it, and stays in that core's L2;
//   a panel of a   (six rows of the slab) stays in L1 while it meets every column of the block.
//
// Threads share out the columns of c, so they meet at most twice a slab. Each element's sum runs in
// an order that depends on the shape alone: its bits do not change with the thread count.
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
constexpr int64_t kSlabRows = 2112, kSlabDepth = 2 * kDepth;  // A slab is 6 MiB.
constexpr int64_t kPackRows = 16 * kTileRows;
// A 16-bit c has its sums in an fp32 buffer, which this bounds.
constexpr int64_t kSumColumns = 2304;
static_assert(kBlockColumns % kTileColumns == 0);

Row a_row(const op::MatMul& op, int64_t row) { return Row(op.a, row) + op.a_column; }
Row c_row(const op::MatMul& op, int64_t row) { return Row(op.c, row) + op.c_column; }

// Packing reads short runs from far-apart rows, which no hardware prefetcher follows.
HWY_INLINE void prefetch_later_run(ConstTensor matrix, int64_t row, Run columns) {
  constexpr int64_t kAhead = 12;
  if (row + kAhead >= matrix.rows()) return;
  const auto* run = static_cast<const char*>((Row(matrix, row + kAhead) + columns.first).data());
  const int64_t bytes = columns.count * size_of(matrix.type());
  for (int64_t at = 0; at < bytes; at += 64) prefetch(run + at);
}

// Rows of a transposed a, as panels of [k][kTileRows].
void pack_panels(const op::MatMul& op, Run rows, Run depth, float* panels) {
  float line[kPackRows] = {};
  for (int64_t k = 0; k < depth.count; ++k) {
    prefetch_later_run(op.a, depth.first + k, {op.a_column + rows.first, rows.count});
    copy_row(a_row(op, depth.first + k) + rows.first, rows.count, Row(line));
    for (int64_t i = 0; i < rows.count; i += kTileRows) {
      std::memcpy(panels + i * depth.count + k * kTileRows, line + i, sizeof(float) * kTileRows);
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

// The part of the product that one packed slab of a contributes to.
struct Slab {
  Run rows, columns, depth;
  int64_t step;   // The depth of a panel.
  float* panels;  // For each step of the depth, all the rows.
  Dense sums;     // [rows, columns]: c itself, if that is fp32.

  float* panel(int64_t level, int64_t row) const {
    return panels + level * step * round_up(rows.count, kTileRows) +
           (row - rows.first) * depth.piece(level, step).count;
  }
};

struct Panel {
  Strided values;
  NextPanel next;
};

// Plain fp32 rows are panels as they lie. 16-bit ones are widened into `room` for each block anew,
// which costs less than a round trip through the shared cache.
Panel panel_of(const op::MatMul& op, const Slab& slab, int64_t level, Run rows, float* room) {
  const Run depth = slab.depth.piece(level, slab.step);
  if (op.transpose_a) {
    const float* packed = slab.panel(level, rows.first);
    const int64_t size = kTileRows * depth.count;
    return {{packed, 1, kTileRows}, {reinterpret_cast<const char*>(packed + size), 1, 0, 4 * size}};
  }
  const auto run = [&](int64_t i) HWY_ATTR { return a_row(op, rows.first + i) + depth.first; };
  const int64_t element = size_of(op.a.type());
  const NextPanel next{static_cast<const char*>(run(kTileRows).data()), kTileRows,
                       op.a.columns() * element, depth.count * element};
  if (op.a.type() == DType::kF32)
    return {{static_cast<float*>(run(0).data()), op.a.columns(), 1}, next};
  for (int64_t i = 0; i < rows.count; ++i) copy_row(run(i), depth.count, Row(room + i * kDepth));
  return {{room, kDepth, 1}, next};
}

void multiply_block(const op::MatMul& op, const Slab& slab, Run rows, Run columns, float* block) {
  const bool narrows = op.c.type() != DType::kF32;
  HWY_ALIGN float bias[kBlockColumns], room[kTileRows * kDepth];
  if (op.bias) copy_row(Row(op.bias) + columns.first, columns.count, Row(bias));

  for (int64_t level = 0; level < slab.depth.pieces(slab.step); ++level) {
    const Run depth = slab.depth.piece(level, slab.step);
    const bool fresh = depth.first == 0 && (narrows || !op.accumulate);
    const bool last = depth.first + depth.count == op.depth();
    pack_block(op, columns, depth, block);

    for (int64_t index = 0; index < rows.pieces(kTileRows); ++index) {
      const Run mine = rows.piece(index, kTileRows);
      const Panel panel = panel_of(op, slab, level, mine, room);
      const Dense c =
          slab.sums.at(mine.first - slab.rows.first, columns.first - slab.columns.first);
      multiply_panel({.a = panel.values,
                      .b = {block, kTileColumns},
                      .addend = fresh ? Dense{op.bias ? bias : nullptr, 0} : c,
                      .c = c,
                      .depth = depth.count},
                     mine.count, columns.count, panel.next);
      for (int64_t i = 0; narrows && last && i < mine.count; ++i) {
        (op.accumulate ? add_row : copy_row)(Row(c[i]), columns.count,
                                             c_row(op, mine.first + i) + columns.first);
      }
    }
  }
}

void multiply_slab(const op::MatMul& op, const Slab& slab, float* blocks, Team& team) {
  const int64_t bands = op.transpose_a ? slab.rows.pieces(kPackRows) : 0;
  team.for_each(slab.depth.pieces(slab.step) * bands, [&](int64_t task, int) HWY_ATTR {
    const Run rows = slab.rows.piece(task % bands, kPackRows);
    pack_panels(op, rows, slab.depth.piece(task / bands, slab.step),
                slab.panel(task / bands, rows.first));
  });

  const ProductTasks tasks(slab.rows, slab.columns, {kTileRows, kTileColumns, kBlockColumns},
                           team.size());
  team.for_each(tasks.count(), [&](int64_t index, int thread) HWY_ATTR {
    const auto [rows, columns] = tasks[index];
    multiply_block(op, slab, rows, columns, blocks + thread * kBlockColumns * kDepth);
  });
}

void matmul(const op::MatMul& op, Team& team) {
  const Run m{0, op.c.rows()}, n{0, op.width()}, k{0, op.depth()};
  if (has_few_rows(op)) return execute(FewRows{op}, team);

  const bool narrows = op.c.type() != DType::kF32;
  const int64_t step = even_piece(k.count, kDepth, 16);
  const int64_t depth =
      op.transpose_a ? step * even_piece(k.pieces(step), kSlabDepth / kDepth) : k.count;
  const int64_t rows = even_piece(m.count, kSlabRows, kTileRows);
  const int64_t columns = narrows ? even_piece(n.count, kSumColumns, kTileColumns) : n.count;

  const int64_t block_floats = team.size() * kBlockColumns * kDepth;
  const int64_t panel_floats = op.transpose_a ? rows * depth : 0;
  float* blocks = team.scratch(block_floats + panel_floats + (narrows ? rows * columns : 0));
  float* panels = blocks + block_floats;

  for (int64_t i = 0; i < m.pieces(rows); ++i) {
    const Dense sums = narrows
                           ? Dense{panels + panel_floats, columns}
                           : Dense{op.c.data<float>(), op.c.columns()}.at(i * rows, op.c_column);
    for (int64_t j = 0; j < n.pieces(columns); ++j) {
      for (int64_t l = 0; l < k.pieces(depth); ++l) {
        multiply_slab(
            op, {m.piece(i, rows), n.piece(j, columns), k.piece(l, depth), step, panels, sums},
            blocks, team);
      }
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
