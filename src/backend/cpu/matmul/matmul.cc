// Matrix products, over words that hold one fp32 value or a pair of bf16 (pairs-inl.h):
//
//   a slab     of b is packed by all threads, and so is one of a unless its rows are words already;
//   a block    of b's slab stays in a core's L2 while that core takes bands of a's rows;
//   a panel    of a (six rows) stays in L1 while it meets every column of the block.
//
// A task is one band against one block, which is short enough that threads of unequal speed end
// together. Each element's sum runs in an order that depends on the shape alone: its bits do not
// change with the thread count.
#include "backend/cpu/kernels.h"
#include "backend/cpu/matmul/amx.h"

#define HWY_TARGET_INCLUDE "backend/cpu/matmul/matmul.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/activation-inl.h"
#include "backend/cpu/matmul/epilogue-inl.h"
#include "backend/cpu/matmul/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kDepth = kLanes == 16 ? 768 : 384;  // Of a slab, in words.
// About half of an L2 cache, which is 1 MiB or more beside AVX-512.
constexpr int64_t kBlockWords = kDepth * (kLanes == 16 ? 192 : 144);
constexpr int64_t kSlabRows = 2112, kSlabWords = 3 << 18;  // Of a's slab, and of b's.
constexpr int64_t kMaxColumns = 2304;                      // Of a slab whose sums wait in a buffer.

// A gated activation's epilogue takes the two halves of c together.
int64_t halves_of(const op::MatMul& op) {
  return op.activation && is_gated(op.activation->kind) ? 2 : 1;
}

template <typename Values>
void activate_part(const op::MatMul& op, Run rows, Run columns) {
  if (op.activation) activate<Values>(*op.activation, rows, columns);
  if (op.activation_backward) activate<Values>(*op.activation_backward, rows, columns);
}

// Fetches the parts of the epilogue's matrices that go with a tile, while the tile is multiplied.
class Prefetcher {
 public:
  explicit Prefetcher(const op::MatMul& op) : size_(size_of(op.c.type())) {
    add(op.c);
    add(op.residual);
    if (op.activation) add(op.activation->y);
    if (const auto& back = op.activation_backward) {
      for (int64_t first = 0; first < back->x.columns(); first += op.width()) {
        add({back->x, first, op.width()});
        add({back->dx, first, op.width()});
      }
      add(back->y);
    }
  }

  void fetch(Run rows, Run columns) const {
    for (const auto& [address, stride] : std::span(matrices_).first(count_)) {
      const char* run = address + rows.first * stride + columns.first * size_;
      for (int64_t i = 0; i < rows.count; ++i) prefetch(run + i * stride, columns.count * size_);
    }
  }

 private:
  void add(ConstSubmatrix m) {
    if (m) matrices_[count_++] = {reinterpret_cast<const char*>(m.address()), m.stride() * size_};
  }

  int64_t size_, count_ = 0;
  std::array<std::pair<const char*, int64_t>, 7> matrices_;
};

template <bool kPairs>
class Product {
 public:
  Product(const op::MatMul& op, KernelContext& context)
      : op_(op),
        later_{.c = op.c, .accumulate = true, .scale = op.scale},
        prefetcher_(op),
        context_(context),
        halves_(halves_of(op)),
        m_{0, op.c.rows()},
        n_{0, op.width() / halves_},
        k_{0, ceil_div(op.depth(), kPairs ? 2 : 1)},
        packs_a_(op.transpose_a || !DepthInRows<kPairs>{op.a}.is_words()),
        buffers_(op.c.type() != DType::kF32 && k_.count > kDepth),
        depth_(even_piece(k_.count, kDepth, 16)),
        height_(even_piece(m_.count, kSlabRows, kTileRows)),
        width_(even_piece(n_.count, max_columns() / halves_, kTileColumns)) {
    const int64_t of_b = halves_ * width_ * depth_, of_a = packs_a_ ? height_ * depth_ : 0;
    b_ = context.scratch(of_b + of_a + (buffers_ ? halves_ * height_ * width_ : 0));
    a_ = b_ + of_b;
    buffer_ = a_ + of_a;
  }

  void run() {
    for (int64_t i = 0; i < m_.pieces(height_); ++i) {
      for (int64_t j = 0; j < n_.pieces(width_); ++j) {
        for (int64_t k = 0; k < k_.pieces(depth_); ++k) {
          slab_ = {m_.piece(i, height_), n_.piece(j, width_), k_.piece(k, depth_)};
          // With one slab along the depth, what was packed last may serve again.
          const bool deep = k_.count > depth_;
          pack(packs_a_ && (deep || j == 0), deep || i == 0 || n_.count > width_);
          multiply();
        }
      }
    }
  }

 private:
  int64_t max_columns() const {
    return buffers_ ? std::min(kMaxColumns, kSlabWords / depth_) : kSlabWords / depth_;
  }

  // Where a tile's worth of b lies, from a column of the slab on.
  Dense packed_b(int64_t column, int64_t half) const {
    return {b_ + (half * width_ + column - slab_.columns.first) * slab_.depth.count, kTileColumns};
  }
  float* packed_a(int64_t row) const { return a_ + (row - slab_.rows.first) * slab_.depth.count; }

  void pack(bool a, bool b) const {
    // A b that is not transposed is read along its rows, so it is split along the depth.
    const int64_t columns = op_.transpose_b ? kTileColumns : width_;
    const int64_t steps = op_.transpose_b ? depth_ : ceil_div(KernelContext::kPiece, width_);
    const int64_t across = slab_.columns.pieces(columns), down = slab_.depth.pieces(steps);
    const int64_t bands = a ? slab_.rows.pieces(kBandRows) : 0;
    context_.for_each(bands + (b ? halves_ * across * down : 0), [&](int64_t index, int) HWY_ATTR {
      if (index < bands) {
        const Run rows = slab_.rows.piece(index, kBandRows);
        return pack_a<kPairs>(op_, rows, slab_.depth, packed_a(rows.first));
      }
      index -= bands;
      const int64_t half = index / (across * down);
      const Run own = slab_.columns.piece(index / down % across, columns);
      const Run depth = slab_.depth.piece(index % down, steps);
      pack_b<kPairs>(op_, {own.first + half * n_.count, own.count}, depth,
                     {packed_b(own.first, half)[depth.first - slab_.depth.first],
                      kTileColumns * slab_.depth.count});
    });
  }

  void multiply() const {
    const int64_t bands = slab_.rows.pieces(kBandRows), tiles = slab_.columns.pieces(kTileColumns);
    const int64_t fitting = std::max<int64_t>(1, kBlockWords / (halves_ * depth_ * kTileColumns));
    const int64_t wanted = ceil_div(8 * int64_t{context_.size()}, bands);
    const int blocks = int(std::min(tiles, std::max(ceil_div(tiles, fitting), wanted)));
    context_.for_each(blocks * bands, [&](int64_t index, int) HWY_ATTR {
      const Partition block{int(index / bands), blocks};
      const int64_t first = block.first(tiles) * kTileColumns;
      const Run rows = slab_.rows.piece(index % bands, kBandRows);
      const Run columns{slab_.columns.first + first,
                        std::min(block.size(tiles) * kTileColumns, slab_.columns.count - first)};
      for (int64_t i = 0; i < rows.pieces(kTileRows); ++i) {
        multiply_panel(rows.piece(i, kTileRows), columns);
      }
    });
  }

  void multiply_panel(Run rows, Run columns) const {
    const Run depth = slab_.depth;
    const bool first = depth.first == 0, last = depth.first + depth.count == k_.count;
    const bool stores = last || !buffers_;
    const Strided panel = panel_at(rows.first);
    const int64_t tiles = columns.pieces(kTileColumns);
    HWY_ALIGN float tile[kTileRows * kTileColumns];

    for (int64_t j = 0; j < tiles; ++j) {
      const Run own = columns.piece(j, kTileColumns);
      prefetch_next_panel(panel, {int(j), int(tiles)});
      if (stores) prefetcher_.fetch(rows, own);
      for (int64_t half = 0; half < halves_; ++half) {
        const Dense sums = Dense{buffers_ ? buffer_ : nullptr, halves_ * width_}.at(
            rows.first - slab_.rows.first, half * width_ + own.first - slab_.columns.first);
        for (int64_t i = 0; buffers_ && i < rows.count; ++i)
          prefetch(sums[i], sizeof tile / kTileRows);
        const TileProduct product{.a = panel,
                                  .b = packed_b(own.first, half),
                                  .addend = first ? Dense() : sums,
                                  .c = stores ? Dense{tile, kTileColumns} : sums,
                                  .depth = depth.count};
        multiply_tile<kPairs>(product, rows.count, own.count);
        if (!stores) continue;
        store_sums<kPairs>(first || buffers_ ? op_ : later_, rows,
                           {own.first + half * n_.count, own.count}, product.c);
      }
    }
    if (last) activate_part<std::conditional_t<kPairs, Bf16Row, Row>>(op_, rows, columns);
  }

  Strided panel_at(int64_t row) const {
    if (!packs_a_) return DepthInRows<kPairs>{op_.a}.words().at(row, slab_.depth.first).plain();
    if (op_.transpose_a) return {packed_a(row), 1, kTileRows};
    return {packed_a(row), slab_.depth.count, 1};
  }

  // Each tile prefetches one part of the next panel. A packed panel needs no software prefetch.
  void prefetch_next_panel(Strided panel, Partition share) const {
    const int64_t lines = ceil_div(slab_.depth.count, 16);
    for (int i = kTileRows; !packs_a_ && i < 2 * kTileRows; ++i) {
      prefetch(panel.from_row(i).data + 16 * share.first(lines), 64 * share.size(lines));
    }
  }

  const op::MatMul& op_;
  const op::MatMul later_;  // How an fp32 c takes the sums of each slab after its first.
  const Prefetcher prefetcher_;
  KernelContext& context_;
  const int64_t halves_;  // n_ covers one.
  const Run m_, n_, k_;
  const bool packs_a_;
  const bool buffers_;  // A 16-bit c is rounded once, so its sums wait in fp32 for the last slab.
  const int64_t depth_, height_, width_;  // Of a whole slab.
  float *a_, *b_, *buffer_;
  struct {
    Run rows, columns, depth;
  } slab_{};
};

void matmul_on_amx(const op::MatMul& op, KernelContext& context) {
  const int64_t width = op.width() / halves_of(op), gates = op.width() - width;
  if (gates > 0)
    multiply_on_amx(
        op, {0, gates}, [](Run, Run) {}, context);
  const auto epilogue = [&](Run rows, Run columns) HWY_ATTR {
    activate_part<Bf16Row>(op, rows, {columns.first - gates, columns.count});
  };
  multiply_on_amx(op, {gates, width}, epilogue, context);
}

void matmul(const op::MatMul& op, KernelContext& context) {
  if (is_fp8(op.a.type())) return execute(Fp8Product{op}, context);
  const Bf16Unit unit = context.unit_for(op.a.type());
  if (has_few_rows(op)) {
    execute(FewRows{op}, context);
    if (op.activation) execute(*op.activation, context);
    if (op.activation_backward) execute(*op.activation_backward, context);
  } else if (unit == Bf16Unit::kAmx) {
    matmul_on_amx(op, context);
  } else if (unit == Bf16Unit::kVectors) {
    Product<true>(op, context).run();
  } else {
    Product<false>(op, context).run();
  }
  if (op.bias_gradient) execute(*op.bias_gradient, context);
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::MatMul, matmul)
}  // namespace megalith::cpu
#endif
