// The product of a few rows and a few vectors of columns, held in registers. Every matrix product
// and every attention tile is made of these.
#if defined(MEGALITH_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEGALITH_TILE_INL_H
#undef MEGALITH_TILE_INL_H
#else
#define MEGALITH_TILE_INL_H
#endif

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {

// The sums, a row of b and one element of a must all fit: 15 of 16 registers, or 29 of 32.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// Into L2 alone. What streams through L1 would push it out before its turn.
HWY_INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// An fp32 matrix with any strides, so that a transpose is free.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;

  HWY_INLINE Strided from_row(int64_t row) const {
    return {data + row * row_stride, row_stride, column_stride};
  }
};

// An fp32 matrix whose rows are dense.
struct Dense {
  float* data = nullptr;
  int64_t stride = 0;

  HWY_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  HWY_INLINE Dense at(int64_t row, int64_t column) const {
    return {data ? data + row * stride + column : nullptr, stride};
  }
  HWY_INLINE Strided plain() const { return {data, stride, 1}; }
  HWY_INLINE Strided transposed() const { return {data, 1, stride}; }
};

// c = a·b + addend, for a: [rows, depth] and b: [depth, kTileColumns]. The addend may be absent,
// be c, or be one row with a stride of 0.
struct TileProduct {
  Strided a;
  Dense b, addend, c;
  int64_t depth;
};

template <int kRows>
HWY_NOINLINE void multiply_rows(const TileProduct& t) {
  Vec sums[kRows][kTileVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) sums[i][j] = splat(0);
  }
  const float *a = t.a.data, *b = t.b.data;
#pragma GCC unroll 4
  for (int64_t k = t.depth; k > 0; --k, a += t.a.column_stride, b += t.b.stride) {
    Vec right[kTileVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) right[j] = load(b + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Vec left = splat(a[i * t.a.row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kTileVectors; ++j) sums[i][j] = hn::MulAdd(left, right[j], sums[i][j]);
    }
  }
  const Dense addend = t.addend, c = t.c;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kTileVectors; ++j) {
      if (addend.data) sums[i][j] = sums[i][j] + load(addend[i] + j * kLanes);
      store(sums[i][j], c[i] + j * kLanes);
    }
  }
}

HWY_INLINE void multiply_tile(const TileProduct& t, int64_t rows) {
  if (HWY_LIKELY(rows >= kTileRows)) return multiply_rows<kTileRows>(t);
  constexpr void (*kFewer[])(const TileProduct&) = {
      multiply_rows<1>, multiply_rows<2>, multiply_rows<3>, multiply_rows<4>, multiply_rows<5>};
  kFewer[rows - 1](t);
}

// Turns `count` sums of a·b into c's elements from (row, column) on.
inline void store_sums(const op::MatMul& op, int64_t row, int64_t column, int64_t count,
                       const float* sums) {
  const Row c = Row(op.c, row) + column, bias = Row(op.bias) + column;
  const Row addend = op.accumulate ? c : Row(op.residual, row) + column;
  const bool biased = bool(op.bias), adds = op.accumulate || op.residual;
  const Vec scale = splat(op.scale);
  for (const Part p : Parts{count}) {
    Vec value = Row(sums)[p] * scale;
    if (biased) value = value + bias[p];
    c.set(p, adds ? value + addend[p] : value);
  }
}

// to[j][i] = from[i][j], for from: [rows, columns].
inline void transpose(Dense from, int64_t rows, int64_t columns, Dense to) {
  int64_t whole_rows = 0, whole_columns = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<float> four;
  const hn::Full128<uint64_t> two;
  whole_rows = rows / 4 * 4;
  whole_columns = columns / 4 * 4;
  for (int64_t j = 0; j < whole_columns; j += 4) {
    for (int64_t i = 0; i < whole_rows; i += 4) {
      const auto a = hn::LoadU(four, from[i] + j), b = hn::LoadU(four, from[i + 1] + j);
      const auto c = hn::LoadU(four, from[i + 2] + j), d = hn::LoadU(four, from[i + 3] + j);
      const auto ab01 = hn::BitCast(two, hn::InterleaveLower(four, a, b));
      const auto cd01 = hn::BitCast(two, hn::InterleaveLower(four, c, d));
      const auto ab23 = hn::BitCast(two, hn::InterleaveUpper(four, a, b));
      const auto cd23 = hn::BitCast(two, hn::InterleaveUpper(four, c, d));
      hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, ab01, cd01)), four, to[j] + i);
      hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, ab01, cd01)), four, to[j + 1] + i);
      hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, ab23, cd23)), four, to[j + 2] + i);
      hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, ab23, cd23)), four, to[j + 3] + i);
    }
  }
#endif
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to[j][i] = from[i][j];
  }
}

}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
