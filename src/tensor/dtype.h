// Element types, and exact scalar conversions for the 16-bit ones.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace megalith {

// An element of k4Bit is one byte of a quantised row; see backend/ops/four_bit.h.
enum class DType : uint8_t { kF32, kBF16, kF16, kI32, kU8, kE4M3, kE5M2, k4Bit };

constexpr bool is_fp8(DType type) { return type == DType::kE4M3 || type == DType::kE5M2; }
constexpr float largest_of(DType fp8) { return fp8 == DType::kE4M3 ? 448 : 57344; }

constexpr int64_t size_of(DType type) {
  if (type == DType::kU8 || type == DType::k4Bit || is_fp8(type)) return 1;
  return type == DType::kBF16 || type == DType::kF16 ? 2 : 4;
}

// The types that every operation takes. FP8 needs scales, and only matmuls take it.
constexpr bool is_float(DType type) {
  return type == DType::kF32 || type == DType::kBF16 || type == DType::kF16;
}

constexpr std::string_view name_of(DType type) {
  constexpr std::string_view kNames[] = {"fp32",  "bf16", "fp16", "int32",
                                         "uint8", "e4m3", "e5m2", "4-bit"};
  return kNames[static_cast<int>(type)];
}

constexpr float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
constexpr uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return uint16_t((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

constexpr float from_f16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00 ? 224U << 23 : 112U << 23;
  const float value = magnitude < 0x400 ? float(magnitude) * 0x1p-24F
                                        : std::bit_cast<float>((magnitude << 13) + rebias);
  return bits & 0x8000 ? -value : value;
}

// Rounds to nearest, ties to even, and overflows to infinity, which loss scaling relies on.
constexpr uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  uint32_t half = 0;
  if (magnitude >= 143U << 23) {
    half = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude < 113U << 23) {
    // A float next to 0.5 moves in steps of 2^-24, as subnormal halves do: the sum rounds for us.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FF;
  } else {
    half = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
  return uint16_t(half | (bits >> 16 & 0x8000));
}

}  // namespace megalith
