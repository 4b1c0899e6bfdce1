// The kernels for 4-bit weights, against bitsandbytes' formula on its own layout, in double
// precision.
#include <cstring>

#include "backend/conformance.h"
#include "params/four_bit_tensor.h"

namespace megalith {
namespace {

// Random codes and scales.
struct RandomFourBit {
  RandomFourBit(Shape shape, FourBitFormat format) : values(shape) {
    constexpr float kOffset = 0.3F;
    std::mt19937 lot(shape.size());
    const int64_t blocks = ceil_div(shape.size(), 64);
    for (int64_t i = 0; i < shape.size() / 2; ++i) codes += char(lot());
    for (int64_t i = 0; i < blocks; ++i) scale_codes += char(lot());
    for (int64_t i = 0; i < blocks; ++i) floats.push_back(float(lot() % 1000) / 4000);
    const std::string_view bytes(reinterpret_cast<const char*>(floats.data()), 4 * floats.size());
    tensor = {shape, format, codes, format.double_quant ? std::string_view(scale_codes) : bytes,
              bytes, kOffset};

    const std::span<const float> codebook = codebook_of(format);
    for (int64_t i = 0; i < shape.size(); ++i) {
      const double scale =
          format.double_quant
              ? double(codebook[16 + uint8_t(scale_codes[i / 64])]) * floats[i / 64 / 256] + kOffset
              : floats[i / 64];
      values.values[i] =
          scale * codebook[i % 2 == 0 ? uint8_t(codes[i / 2]) / 16 : uint8_t(codes[i / 2]) % 16];
    }
  }

  std::string rows_of(Span columns) const {
    const int64_t width = FourBitRow{columns.size(), tensor.format.double_quant}.bytes();
    std::string rows(values.rows() * width, '\xFF');
    for (int64_t row = 0; row < values.rows(); ++row)
      tensor.write_row(row, columns, &rows[row * width]);
    return rows;
  }

  std::string codes, scale_codes;
  std::vector<float> floats;
  FourBitTensor tensor;
  Matrix values;
};

// Blocks that cross the ends of rows, a tensor rank's columns, and rows of several nested blocks.
const std::pair<Shape, Span> kFourBitCases[] = {
    {{1, 32}, {0, 32}}, {{203, 96}, {0, 96}}, {{70, 640}, {288, 608}}, {{2, 16448}, {32, 16448}}};
const FourBitFormat kFourBitFormats[] = {{}, {.is_fp4 = true, .double_quant = false}};

TEST_P(Conformance, FourBitWeights) {
  for (const FourBitFormat format : kFourBitFormats) {
    for (const auto& [shape, columns] : kFourBitCases) {
      SCOPED_TRACE(shape.str());
      const RandomFourBit whole(shape, format);
      const FourBitRow layout{columns.size(), format.double_quant};
      const FourBitMatrix weight{
          upload(whole.rows_of(columns).data(), DType::k4Bit, {shape.rows(), layout.bytes()}),
          upload(codebook_of(format).data(), DType::kF32, kCodebookSize), layout};
      const Matrix dense = columns_of(whole.values, columns.first, columns.size());
      const Tensor out = blank(dense.shape);
      run(op::Dequantize{weight, out});
      EXPECT_TRUE(near(out, dense));

      for (const int64_t rows : {1, 11}) {
        const Operand a = random({rows, columns.size()}, 1 / std::sqrt(columns.size()));
        const Operand bias = random(shape.rows()), c = random({rows, shape.rows()});
        const Matrix expected = product(a, transposed(dense));
        const Tensor plain = blank(c.shape);
        run(op::FourBitMatMul{.a = a.tensor, .weight = weight, .c = plain});
        run(op::FourBitMatMul{a.tensor, weight, bias.tensor, c.tensor, c.tensor});
        EXPECT_TRUE(near(plain, expected));
        EXPECT_TRUE(near(c.tensor, expected + bias + c));
      }
    }
  }
}

// tests/peers/test_qlora.py compares the codes with bitsandbytes' own.
TEST(FourBitTensor, EachWeightBecomesItsNearestValue) {
  std::mt19937 lot(1);
  for (const Shape shape : {Shape(1, 1), Shape(7, 9), Shape(130, 300), Shape(5000, 67)}) {
    std::vector<float> weights(shape.size());
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = i / 64 == 2 ? 0 : std::normal_distribution<float>()(lot);
    const auto read = [&](Span rows, float* to) {
      std::copy_n(&weights[rows.first * shape.columns()], rows.size() * shape.columns(), to);
    };
    const FourBitTensor tensor = quantize_to_nf4(shape, read, "w");
    const std::span<const float> values = codebook_of({}).first(kFourBitValues);
    std::vector<float> back(weights.size());
    for (int64_t row = 0; row < shape.rows(); ++row)
      tensor.dequantize(row, {0, shape.columns()}, &back[row * shape.columns()], 1);
    for (size_t first = 0; first < weights.size(); first += 64) {
      const size_t end = std::min(first + 64, weights.size());
      float absmax = 0;
      for (size_t i = first; i < end; ++i) absmax = std::max(absmax, std::abs(weights[i]));
      for (size_t i = first; i < end; ++i) {
        const float best = absmax * std::ranges::min(values, {}, [&](float value) {
                             return std::abs(value * absmax - weights[i]);
                           });
        const float chosen =
            absmax * values[uint8_t(tensor.codes[i / 2]) >> (i % 2 == 0 ? 4 : 0) & 15];
        ASSERT_LE(std::abs(chosen - weights[i]), std::abs(best - weights[i]) + 1e-6);
        ASSERT_NEAR(back[i], chosen, 0.025);  // The scales' own rounding.
      }
    }
    weights.back() = NAN;
    EXPECT_THROW(quantize_to_nf4(shape, read, "w"), Error);
  }
}

}  // namespace
}  // namespace megalith
