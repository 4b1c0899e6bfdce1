#pragma once

#include "elements.h"

struct float2 {
  float x, y;
};

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
enum __nv_saturation_t { __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t,
                                         __nv_fp8_interpretation_t kind) {
  const auto type = kind == __NV_E4M3 ? megalith::DType::kE4M3 : megalith::DType::kE5M2;
  return uint16_t(emulation::to_fp8(pair.x, type) | emulation::to_fp8(pair.y, type) << 8);
}
// NOLINTEND(bugprone-reserved-identifier)
