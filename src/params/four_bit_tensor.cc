#include "params/four_bit_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace megalith {
namespace {

constexpr int64_t kBlock = FourBitRow::kBlock, kBlocksInNested = FourBitRow::kNestedBlock / kBlock;
using Codebook = std::array<float, kCodebookSize>;
using FourBitValues = std::array<float, kFourBitValues>;

// Quantiles of the normal distribution, from the QLoRA paper.
constexpr FourBitValues kNf4{-1.0F,
                             -0.6961928009986877F,
                             -0.5250730514526367F,
                             -0.39491748809814453F,
                             -0.28444138169288635F,
                             -0.18477343022823334F,
                             -0.09105003625154495F,
                             0.0F,
                             0.07958029955625534F,
                             0.16093020141124725F,
                             0.24611230194568634F,
                             0.33791524171829224F,
                             0.44070982933044434F,
                             0.5626170039176941F,
                             0.7229568362236023F,
                             1.0F};

FourBitValues fp4_values() {
  constexpr float kTwelfths[] = {0, 0.0625F, 8, 12, 4, 6, 2, 3};
  FourBitValues values{};
  for (int code = 0; code < kFourBitValues; ++code)
    values[code] = kTwelfths[code % 8] / (code < 8 ? 12.0F : -12.0F);
  return values;
}

// The scales' values are 0, 1, and on both sides of 0 the middles of 2^i equal bins in the decade
// that ends at 10^(i - 6).
Codebook make_codebook(const FourBitValues& values) {
  Codebook codebook{};
  float* const scale_values = std::ranges::copy(values, codebook.data()).out;
  float* next = scale_values + 1;
  *next++ = 1;
  for (int decade = 0; decade < 7; ++decade) {
    for (int bin = 0, bins = 1 << decade; bin < bins; ++bin) {
      const auto middle = float(std::pow(10, decade - 6) * (0.1 + 0.9 * (bin + 0.5) / bins));
      *next++ = middle;
      *next++ = -middle;
    }
  }
  std::sort(scale_values, next);
  return codebook;
}

// The index of the nearest of some rising values. A tie goes to the lower.
uint8_t nearest(std::span<const float> values, float x) {
  const auto above =
      size_t(std::ranges::lower_bound(values.first(values.size() - 1), x) - values.begin());
  return uint8_t(above > 0 && x <= (values[above - 1] + values[above]) / 2 ? above - 1 : above);
}

// Returns the block's largest magnitude, which is finite only if all its weights are. The loops are
// written so that the compiler vectorises them.
float quantize_block(const float* weights, char* to) {
  int32_t bits = 0;  // Magnitudes rise with their bits, and NaN's are the highest.
  for (int i = 0; i < kBlock; ++i)
    bits = std::max(bits, std::bit_cast<int32_t>(weights[i]) & INT32_MAX);
  const auto absmax = std::bit_cast<float>(bits);
  const float inverse = 1 / std::max(absmax, 1e-38F);
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; ++i) {
    int32_t code = 0;
#pragma GCC unroll 15
    for (int k = 1; k < kFourBitValues; ++k)
      code += weights[i] * inverse > (kNf4[k - 1] + kNf4[k]) / 2;
    codes[i] = code;
  }
  for (int64_t i = 0; i < kBlock / 2; ++i) to[i] = char(codes[2 * i] << 4 | codes[2 * i + 1]);
  return absmax;
}

float float_in(std::string_view array, int64_t index) {
  float value = 0;
  std::memcpy(&value, array.data() + index * sizeof value, sizeof value);
  return value;
}

}  // namespace

std::span<const float, kCodebookSize> codebook_of(FourBitFormat format) {
  static const Codebook kOfNf4 = make_codebook(kNf4), kOfFp4 = make_codebook(fp4_values());
  return format.is_fp4 ? kOfFp4 : kOfNf4;
}

std::string describe(FourBitFormat format) {
  return fmt::format("{}{}", format.is_fp4 ? "FP4" : "NF4",
                     format.double_quant ? " with double quantisation" : "");
}

void FourBitTensor::dequantize(int64_t row, Span columns, float* to, int64_t stride) const {
  const float* values = codebook_of(format).data();
  const int64_t end = row * shape.columns() + columns.end;
  for (int64_t at = end - columns.size(); at < end;) {
    const int64_t block = at / kBlock;
    const float scale = !format.double_quant
                            ? float_in(absmax, block)
                            : values[kFourBitValues + uint8_t(absmax[block])] *
                                      float_in(nested_absmax, block / kBlocksInNested) +
                                  offset;
    for (; at < std::min(end, (block + 1) * kBlock); ++at, to += stride)
      *to = values[uint8_t(codes[at / 2]) >> (at % 2 == 0 ? 4 : 0) & 15] * scale;
  }
}

void FourBitTensor::write_row(int64_t row, Span columns, char* to) const {
  constexpr int64_t kGroupBytes = FourBitRow::kGroup / 2, kHalf = kGroupBytes / 2;
  const FourBitRow layout{columns.size(), format.double_quant};
  const int64_t first = row * shape.columns() + columns.first, last = first + columns.size() - 1;
  MEGALITH_CHECK(first % FourBitRow::kGroup == 0 && columns.size() % FourBitRow::kGroup == 0);
  for (int64_t group = 0; group < layout.header_at(); group += kGroupBytes) {
    const char* from = codes.data() + first / 2 + group;
    for (int64_t i = 0; i < kHalf; ++i) {
      const uint8_t front = from[i], back = from[kHalf + i];
      to[group + 2 * i] = char(front >> 4 | (back & 0xF0));
      to[group + 2 * i + 1] = char((front & 15) | back << 4);
    }
  }

  std::fill(to + layout.header_at(), to + layout.bytes(), 0);
  const FourBitRow::Header header{int32_t(first % FourBitRow::kNestedBlock), offset};
  std::memcpy(to + layout.header_at(), &header, sizeof header);
  const auto copy = [&](std::string_view array, int64_t size, int64_t block, int64_t place) {
    array.copy(to + place, (last / block - first / block + 1) * size, first / block * size);
  };
  if (!format.double_quant) return copy(absmax, sizeof(float), kBlock, layout.floats_at());
  copy(nested_absmax, sizeof(float), FourBitRow::kNestedBlock, layout.floats_at());
  copy(absmax, 1, kBlock, layout.scale_codes_at());
}

FourBitTensor quantize_to_nf4(Shape shape, const std::function<void(Span rows, float* to)>& rows,
                              const std::string& name) {
  struct Arrays {
    std::string codes, absmax;
    std::vector<float> nested_absmax;
  };
  const auto made = std::make_shared<Arrays>();
  std::vector<float> scales(ceil_div(shape.size(), kBlock));
  made->codes.resize(scales.size() * kBlock / 2);

  // Each band starts on a block. Zeros fill the last block, and change nothing.
  const int64_t band = round_up(ceil_div(1 << 18, shape.columns()), kBlock);
  std::vector<float> weights(band * shape.columns());
  for (int64_t row = 0, block = 0; row < shape.rows(); row += band) {
    const Span some{row, std::min(shape.rows(), row + band)};
    const int64_t count = some.size() * shape.columns();
    rows(some, weights.data());
    std::fill(weights.begin() + count, weights.end(), 0);
    for (int64_t at = 0; at < count; at += kBlock, ++block)
      scales[block] = quantize_block(&weights[at], &made->codes[block * kBlock / 2]);
  }

  const auto offset =
      float(std::accumulate(scales.begin(), scales.end(), 0.0) / double(scales.size()));
  if (!std::isfinite(offset))
    refuse("{} holds NaN or infinity, which cannot be quantised; download or save the model again",
           name);
  for (float& scale : scales) scale -= offset;
  for (size_t first = 0; first < scales.size(); first += kBlocksInNested) {
    const auto nested =
        std::span(scales).subspan(first, std::min<size_t>(kBlocksInNested, scales.size() - first));
    float largest = 0;
    for (const float scale : nested) largest = std::max(largest, std::abs(scale));
    made->nested_absmax.push_back(largest);
    for (const float scale : nested)
      made->absmax +=
          char(nearest(codebook_of({}).subspan(kFourBitValues), largest > 0 ? scale / largest : 0));
  }
  const std::span<const float> nested = made->nested_absmax;
  return {shape,
          {},
          made->codes,
          made->absmax,
          {reinterpret_cast<const char*>(nested.data()), nested.size_bytes()},
          offset,
          made};
}

}  // namespace megalith
