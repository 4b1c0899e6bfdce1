// Frozen weights in 4 bits, as in QLoRA (Dettmers et al., 2023), and the operations that read them.
// The values are those of bitsandbytes, which cuts a flattened matrix into blocks:
//
//   weight = values[its 4-bit code] · its block's scale
//   scale  = scale_values[its 8-bit code] · its nested block's scale + the matrix's offset
//
// Without double quantisation, each block's scale is stored in fp32.
#pragma once

#include "backend/ops/operand.h"

namespace megalith {

// A codebook holds the 16 `values` and then the 256 `scale_values`.
inline constexpr int64_t kFourBitValues = 16, kCodebookSize = kFourBitValues + 256;

// The layout of one row in memory. A row carries every scale that it needs, although blocks run
// across the ends of rows. So matrices can be fused, reordered and sharded as plain bytes, and a
// weight has the same value under any layout. Its parts are:
//
//   codes    byte i of each group of 32 weights holds weight i in its low half, and i + 16 in its
//   high Header fp32     the scale of each nested block that the row touches, or else of each block
//   uint8    with double quantisation, the scale's code for each block that the row touches
struct FourBitRow {
  static constexpr int64_t kGroup = 32, kBlock = 64, kNestedBlock = 256 * kBlock;  // In weights.
  struct Header {
    int32_t phase;  // The first weight's place in its nested block, a multiple of kGroup.
    float offset;
  };

  int64_t columns = 0;  // A multiple of kGroup.
  bool double_quant = true;

  // The most blocks of this size that a row can touch.
  constexpr int64_t most_of(int64_t block) const {
    return ceil_div(block - kGroup + columns, block);
  }
  constexpr int64_t header_at() const { return columns / 2; }
  constexpr int64_t floats_at() const { return header_at() + int64_t{sizeof(Header)}; }
  constexpr int64_t scale_codes_at() const {
    return floats_at() + 4 * most_of(double_quant ? kNestedBlock : kBlock);
  }
  constexpr int64_t bytes() const {
    return round_up(scale_codes_at() + (double_quant ? most_of(kBlock) : 0), 16);
  }
};

// Reads the scales of one row, in a kernel.
class FourBitScales {
 public:
  MEGALITH_HOST_DEVICE FourBitScales(const FourBitRow& layout, const uint8_t* row,
                                     const float* codebook)
      : header_(*reinterpret_cast<const FourBitRow::Header*>(row + layout.header_at())),
        floats_(reinterpret_cast<const float*>(row + layout.floats_at())),
        codes_(layout.double_quant ? row + layout.scale_codes_at() : nullptr),
        scale_values_(codebook + kFourBitValues) {}

  MEGALITH_HOST_DEVICE float at(int64_t column) const {
    constexpr uint32_t kBlock = FourBitRow::kBlock, kNestedBlock = FourBitRow::kNestedBlock;
    const auto phase = uint32_t(header_.phase);
    const uint32_t block = (phase % kBlock + uint32_t(column)) / kBlock;
    if (!codes_) return floats_[block];
    return scale_values_[codes_[block]] * floats_[(phase + uint32_t(column)) / kNestedBlock] +
           header_.offset;
  }

 private:
  FourBitRow::Header header_;
  const float* floats_;
  const uint8_t* codes_;
  const float* scale_values_;
};

struct FourBitMatrix {
  ConstTensor rows;      // [out, layout.bytes()]
  ConstTensor codebook;  // [kCodebookSize] fp32
  FourBitRow layout;

  Shape shape() const { return {rows.rows(), layout.columns}; }
  MEGALITH_HOST_DEVICE const float* values() const {
    return reinterpret_cast<const float*>(codebook.address());
  }
  MEGALITH_HOST_DEVICE const uint8_t* codes_of(int64_t row) const {
    return reinterpret_cast<const uint8_t*>(rows.address()) + row * rows.columns();
  }
  MEGALITH_HOST_DEVICE FourBitScales scales_of(int64_t row) const {
    return {layout, codes_of(row), values()};
  }
  void check() const {
    MEGALITH_CHECK(layout.columns > 0 && layout.columns % FourBitRow::kGroup == 0);
    MEGALITH_CHECK(op::has_form(rows, DType::k4Bit, {rows.rows(), layout.bytes()}) &&
                   rows.address() % 16 == 0 && op::has_form(codebook, DType::kF32, kCodebookSize));
  }
};

namespace op {

struct Dequantize {
  FourBitMatrix weight;
  Tensor out;  // [out, in]

  static constexpr std::string_view kName = "Dequantize";
  Operands operands() const { return {input(weight.rows), input(weight.codebook), output(out)}; }
  void check() const {
    weight.check();
    MEGALITH_CHECK(is_matrix(out) && out.shape() == weight.shape() && out.address() % 16 == 0);
  }
};

// c = a·weightᵀ + bias + addend, for the few tokens of a decoding pass. The weight is read in its 4
// bits, and is not rounded to the type of `a`.
struct FourBitMatMul {
  static constexpr int64_t kMostRows = 16;  // With more, Dequantize and MatMul are the faster.

  ConstTensor a;  // [m, in]
  FourBitMatrix weight;
  ConstTensor bias;    // [out]. Optional.
  ConstTensor addend;  // Like c, and it may be c. Optional.
  Tensor c;            // [m, out]

  static constexpr std::string_view kName = "FourBitMatMul";
  Operands operands() const {
    return {input(a),    input(weight.rows), input(weight.codebook),
            input(bias), input(addend),      output(c)};
  }
  double flops() const { return 2.0 * double(c.size() * a.columns()); }
  void check() const {
    weight.check();
    MEGALITH_CHECK(is_matrix(a) && a.rows() <= kMostRows && a.columns() == weight.layout.columns &&
                   a.address() % 16 == 0);
    MEGALITH_CHECK(has_form(c, a.type(), {a.rows(), weight.rows.rows()}));
    MEGALITH_CHECK((!bias || has_form(bias, a.type(), c.columns())) &&
                   (!addend || is_like(addend, c)));
  }
};

}  // namespace op
}  // namespace megalith
