// Elements of untyped memory, for the stand-ins of NVIDIA's libraries.
#pragma once

#include <algorithm>
#include <cmath>

#include "tensor/dtype.h"

namespace emulation {

// FP8 from its definition, sharing no code with the kernels.
inline double from_fp8(uint8_t code, megalith::DType type) {
  const bool e4m3 = type == megalith::DType::kE4M3;
  const int digits = e4m3 ? 3 : 2, bias = e4m3 ? 7 : 15;
  const int exponent = (code & 0x7F) >> digits, fraction = code & ((1 << digits) - 1);
  if (e4m3 ? (code & 0x7F) == 0x7F : exponent == 31) return NAN;
  const double size = std::ldexp(fraction + (exponent > 0 ? 1 << digits : 0),
                                 std::max(exponent, 1) - bias - digits);
  return code & 0x80 ? -size : size;
}

// To nearest even, and saturating.
inline uint8_t to_fp8(double value, megalith::DType type) {
  if (std::isnan(value)) return 0x7F;
  const bool e4m3 = type == megalith::DType::kE4M3;
  const int digits = e4m3 ? 3 : 2, least = e4m3 ? -6 : -14;
  const double size = std::min(std::abs(value), e4m3 ? 448.0 : 57344.0);
  const int exponent = size == 0 ? least : std::max(std::ilogb(size), least);
  const int steps = int(std::nearbyint(std::ldexp(size, digits - exponent)));
  return uint8_t((((exponent - least) << digits) + steps) | (std::signbit(value) ? 0x80 : 0));
}

inline double read(const void* data, megalith::DType type, int64_t index) {
  using namespace megalith;
  if (is_fp8(type)) return from_fp8(static_cast<const uint8_t*>(data)[index], type);
  if (type == DType::kF32) return static_cast<const float*>(data)[index];
  return (type == DType::kBF16 ? from_bf16 : from_f16)(static_cast<const uint16_t*>(data)[index]);
}

inline void write(void* data, megalith::DType type, int64_t index, double value) {
  using namespace megalith;
  if (type == DType::kF32) {
    static_cast<float*>(data)[index] = float(value);
  } else {
    static_cast<uint16_t*>(data)[index] = (type == DType::kBF16 ? to_bf16 : to_f16)(float(value));
  }
}

inline bool is_aligned(const void* data, uint32_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

}  // namespace emulation
