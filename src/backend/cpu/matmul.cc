// Matrix products. The operands are copied, widened to fp32, into the order in which the tile
// kernel reads them:
//
//   a slab of a    is packed, if need be, by all threads, and streams from the shared cache;
//   a block of b   is packed by the one thread that uses it, and stays in that core's L2;
//   a panel of a   (six rows of the slab) stays in L1 while it meets every column of the block.
//
// Threads share out the columns of c, so they meet only twice a slab. Each element's sum runs in
// an order that depends on the shape alone: its bits do not change with the thread count.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kDepth = 384;                                 // Of a panel and a block.
constexpr int64_t kBlockColumns = round_up(144, kTileColumns);  // About half of an L2 cache.
constexpr int64_t kSlabRows = 1056, kSlabDepth = 2 * kDepth;    // A slab is 3 MiB.
constexpr int64_t kPackRows = 16 * kTileRows;
// A 16-bit c has its sums in an fp32 buffer, which this bounds.
constexpr int64_t kSumColumns = 16 * kBlockColumns;

struct Span {
  int64_t first, count;

  // The `index`th piece of `size`; the last may be short.
  Span piece(int64_t index, int64_t size) const {
    return {first + index * size, std::min(size, count - index * size)};
  }
  int64_t pieces(int64_t size) const { return ceil_div(count, size); }
};

Row a_row(const op::MatMul& op, int64_t row) { return Row(op.a, row) + op.a_column; }
Row c_row(const op::MatMul& op, int64_t row) { return Row(op.c, row) + op.c_column; }

// Packing reads short runs from far-apart rows, which no hardware prefetcher follows.
HWY_INLINE void prefetch_later_run(ConstTensor matrix, int64_t row, Span columns) {
  constexpr int64_t kAhead = 8;
  if (row + kAhead >= matrix.rows()) return;
  const auto* run = static_cast<const char*>((Row(matrix, row + kAhead) + columns.first).data());
  const int64_t bytes = columns.count * size_of(matrix.type());
  for (int64_t at = 0; at < bytes; at += 64) hwy::Prefetch(run + at);
}

// Plain fp32 rows are panels as they lie.
bool packs_a(const op::MatMul& op) { return op.transpose_a || op.a.type() != DType::kF32; }

// Rows of a, as panels of kTileRows · depth.count floats. A panel keeps the order that a has in
// memory, [row][k] or [k][row], so packing never transposes.
void pack_panels(const op::MatMul& op, Span rows, Span depth, float* panels) {
  if (!op.transpose_a) {
    for (int64_t i = 0; i < rows.count; ++i) {
      prefetch_later_run(op.a, rows.first + i, {op.a_column + depth.first, depth.count});
      copy_row(a_row(op, rows.first + i) + depth.first, depth.count, Row(panels + i * depth.count));
    }
    return;
  }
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
void pack_block(const op::MatMul& op, Span columns, Span depth, float* block) {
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

// One panel against one block: c = a·b + addend over `columns` columns. Meanwhile the next
// panel is fetched, a share with each tile.
void multiply_panel(TileProduct t, int64_t rows, int64_t columns, Dense next) {
  const int64_t share = round_up(ceil_div(t.depth, ceil_div(columns, kTileColumns)), 16);
  for (int64_t fetched = 0; columns >= kTileColumns; columns -= kTileColumns) {
    for (const int64_t end = std::min(fetched + share, t.depth); fetched < end; fetched += 16) {
      for (int i = 0; i < kTileRows; ++i) hwy::Prefetch(next[i] + fetched);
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
  Span rows, columns, depth;
  int64_t step;   // The depth of a panel.
  float* panels;  // For each step of the depth, all the rows.
  Dense sums;     // [rows, columns]: c itself, if that is fp32.

  float* panel(int64_t level, int64_t row) const {
    return panels + level * step * round_up(rows.count, kTileRows) +
           (row - rows.first) * depth.piece(level, step).count;
  }
};

void multiply_block(const op::MatMul& op, const Slab& slab, Span rows, Span columns, float* block) {
  const bool narrows = op.c.type() != DType::kF32;
  HWY_ALIGN float bias[kBlockColumns];
  if (op.bias) copy_row(Row(op.bias) + columns.first, columns.count, Row(bias));

  for (int64_t level = 0; level < slab.depth.pieces(slab.step); ++level) {
    const Span depth = slab.depth.piece(level, slab.step);
    const bool fresh = depth.first == 0 && (narrows || !op.accumulate);
    const bool last = depth.first + depth.count == op.depth();
    pack_block(op, columns, depth, block);

    for (int64_t index = 0; index < rows.pieces(kTileRows); ++index) {
      const Span mine = rows.piece(index, kTileRows);
      const Dense panel = packs_a(op)
                              ? Dense{slab.panel(level, mine.first), depth.count}
                              : Dense{const_cast<float*>(op.a.data<float>()), op.a.columns()}.at(
                                    mine.first, op.a_column + depth.first);
      const Dense c =
          slab.sums.at(mine.first - slab.rows.first, columns.first - slab.columns.first);
      multiply_panel({.a = op.transpose_a ? Strided{panel.data, 1, kTileRows} : panel.plain(),
                      .b = {block, kTileColumns},
                      .addend = fresh ? Dense{op.bias ? bias : nullptr, 0} : c,
                      .c = c,
                      .depth = depth.count},
                     mine.count, columns.count, panel.at(kTileRows, 0));
      for (int64_t i = 0; narrows && last && i < mine.count; ++i) {
        (op.accumulate ? add_row : copy_row)(Row(c[i]), columns.count,
                                             c_row(op, mine.first + i) + columns.first);
      }
    }
  }
}

void multiply_slab(const op::MatMul& op, const Slab& slab, float* blocks, Team& team) {
  const int64_t bands = packs_a(op) ? slab.rows.pieces(kPackRows) : 0;
  team.for_each(slab.depth.pieces(slab.step) * bands, [&](int64_t task, int) HWY_ATTR {
    const Span rows = slab.rows.piece(task % bands, kPackRows);
    pack_panels(op, rows, slab.depth.piece(task / bands, slab.step),
                slab.panel(task / bands, rows.first));
  });

  // Equal tasks, a whole number for each thread. Cutting the rows packs b again, so it is the
  // columns that are cut until blocks would get thin.
  const int64_t tiles = slab.columns.pieces(kTileColumns);
  const int64_t wanted = round_up(slab.columns.pieces(kBlockColumns), team.size());
  const int64_t across = std::min(wanted, slab.columns.pieces(kBlockColumns / 3));
  const int64_t height = round_up(ceil_div(slab.rows.count, ceil_div(wanted, across)), kTileRows);
  team.for_each(across * slab.rows.pieces(height), [&](int64_t task, int thread) HWY_ATTR {
    const int64_t first = task % across * tiles / across * kTileColumns;
    const int64_t end = (task % across + 1) * tiles / across * kTileColumns;
    multiply_block(op, slab, slab.rows.piece(task / across, height),
                   {slab.columns.first + first, std::min(end, slab.columns.count) - first},
                   blocks + thread * kBlockColumns * kDepth);
  });
}

void matmul(const op::MatMul& op, Team& team) {
  const Span m{0, op.c.rows()}, n{0, op.width()}, k{0, op.depth()};
  if (m.count <= kFewRows && op.transpose_b && !op.transpose_a) return execute(FewRows{op}, team);

  const bool narrows = op.c.type() != DType::kF32;
  const int64_t step = even_piece(k.count, kDepth, 16);
  const int64_t depth = step * even_piece(k.pieces(step), kSlabDepth / kDepth);
  const int64_t rows = even_piece(m.count, kSlabRows, kTileRows);
  const int64_t columns = narrows ? even_piece(n.count, kSumColumns, kTileColumns) : n.count;

  const int64_t block_floats = team.size() * kBlockColumns * kDepth;
  const int64_t panel_floats = (rows + kTileRows) * depth;  // Room for the last prefetch.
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
