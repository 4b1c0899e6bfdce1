// Kernels that read 4-bit weights. A block's 16 possible weights lie in registers, and its codes
// choose among them.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/four_bit.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kHalfGroup = FourBitRow::kGroup / 2;
constexpr int kTableVectors = kFourBitValues / kLanes;

// Calls use(column, front, back) with the row's weights from `column` on, and from 16 columns
// later.
template <typename Use>
HWY_INLINE void for_each_weight(const FourBitMatrix& weight, int64_t row, const Use& use) {
  const hn::RebindToSigned<Floats> integers;
  const auto constant = [&](int value) HWY_ATTR { return hn::Set(integers, value); };
  const uint8_t* codes = weight.codes_of(row);
  const FourBitScales scales = weight.scales_of(row);
  const float* values = weight.values();
  for (int64_t first = 0, end = weight.layout.columns; first < end; first += FourBitRow::kGroup) {
    const Vec scale = splat(scales.at(first));
    Vec table[kTableVectors];
    for (int i = 0; i < kTableVectors; ++i) table[i] = load(values + i * kLanes) * scale;
    const auto look_up = [&](auto code) HWY_ATTR {
      const auto lanes = hn::IndicesFromVec(Floats(), hn::And(code, constant(kLanes - 1)));
      Vec found = hn::TableLookupLanes(table[0], lanes);
      for (int i = 1; i < kTableVectors; ++i) {
        found = hn::IfThenElse(hn::RebindMask(Floats(), code < constant(i * kLanes)), found,
                               hn::TableLookupLanes(table[i], lanes));
      }
      return found;
    };
    for (int64_t i = 0; i < kHalfGroup; i += kLanes) {
      const auto bytes =
          hn::PromoteTo(integers, hn::LoadU(hn::Rebind<uint8_t, Floats>(), codes + first / 2 + i));
      use(first + i, look_up(hn::And(bytes, constant(15))), look_up(hn::ShiftRight<4>(bytes)));
    }
  }
}

template <typename Values>
void dequantize_on(const op::Dequantize& op, KernelContext& context) {
  context.for_each_row(op.out.rows(), op.out.columns(), [&](int64_t row) HWY_ATTR {
    const Values out(op.out, row);
    for_each_weight(op.weight, row, [out](int64_t column, Vec front, Vec back) HWY_ATTR {
      out.set({column, kLanes}, front);
      out.set({column + kHalfGroup, kLanes}, back);
    });
  });
}
MEGALITH_CHOOSE_ROWS(op::Dequantize, dequantize, out)

// sums[i · stride] = row i of `a` · a row of the weight.
template <int kRows>
void dot_four_bit(const float* a, const FourBitMatrix& weight, int64_t row, float* sums,
                  int64_t stride) {
  const int64_t depth = weight.layout.columns;
  Vec fronts[kRows], backs[kRows];
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) fronts[i] = backs[i] = splat(0);
  for_each_weight(weight, row, [&](int64_t column, Vec front, Vec back) HWY_ATTR {
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      fronts[i] = hn::MulAdd(load(a + i * depth + column), front, fronts[i]);
      backs[i] = hn::MulAdd(load(a + i * depth + column + kHalfGroup), back, backs[i]);
    }
  });
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) sums[i * stride] = sum_of(fronts[i] + backs[i]);
}

void four_bit_matmul(const op::FourBitMatMul& op, KernelContext& context) {
  constexpr int64_t kOutputs = 64, kRowsAtOnce = 4;
  constexpr std::array kDots{dot_four_bit<1>, dot_four_bit<2>, dot_four_bit<3>, dot_four_bit<4>};
  const int64_t rows = op.a.rows(), depth = op.a.columns();
  float* a = context.scratch(op.a.size());
  copy_row(Row(op.a), op.a.size(), Row(a));
  context.for_each(ceil_div(op.c.columns(), kOutputs), [&](int64_t task, int) HWY_ATTR {
    const int64_t first = task * kOutputs, count = std::min(kOutputs, op.c.columns() - first);
    float sums[op::FourBitMatMul::kMostRows][kOutputs];
    for (int64_t j = 0; j < count; ++j) {
      prefetch(op.weight.codes_of(first + j + 2), op.weight.rows.columns());
      for (int64_t i = 0; i < rows; i += kRowsAtOnce)
        kDots[std::min(kRowsAtOnce, rows - i) - 1](a + i * depth, op.weight, first + j, &sums[i][j],
                                                   kOutputs);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (const Part p : Parts{count}) {
        Vec sum = Row(sums[i])[p];
        if (op.bias) sum = sum + (Row(op.bias) + first)[p];
        if (op.addend) sum = sum + (Row(op.addend, i) + first)[p];
        (Row(op.c, i) + first).set(p, sum);
      }
    }
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Dequantize, dequantize)
MEGALITH_DISPATCH(op::FourBitMatMul, four_bit_matmul)
}  // namespace megalith::cpu
#endif
