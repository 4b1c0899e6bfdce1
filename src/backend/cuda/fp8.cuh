// The building blocks of the kernels that write FP8.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/device.cuh"

namespace megalith::cuda {

// Eight FP8 values, which are one 64-bit access. The first is the lowest byte.
using Codes = unsigned long long;

// One instruction casts two values. It would saturate an infinity too, so x·0 turns that into NaN.
__device__ inline Codes encode(Vec8 x, Vec8 multiplier, DType type) {
  const Vec8 v = x * multiplier + x * 0.0F;
  Codes codes = 0;
  for (int i = 0; i < 8; i += 2) {
    const float2 pair{v[i], v[i + 1]};
    const Codes two = type == DType::kE4M3
                          ? __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)
                          : __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E5M2);
    codes |= two << 8 * i;
  }
  return codes;
}

__device__ inline Vec8 all_eight(float value) {
  return eight([&](int) { return value; });
}

__device__ inline Codes& codes_at(ConstTensor matrix, int64_t row, int64_t column) {
  return *reinterpret_cast<Codes*>(matrix.address() + row * matrix.columns() + column);
}

// fmaxf passes over NaNs.
__device__ inline float amax_of(Vec8 x, float amax = 0) {
  for (int i = 0; i < 8; ++i) amax = fmaxf(amax, fabsf(x[i]));
  return amax;
}

// Raises `amax` to the largest value in the block, all of whose threads call this. Magnitudes are
// ordered as their bits are, and a maximum is the same in any order.
__device__ inline void raise_amax(float& amax, float value) {
  value = block_max(value);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<unsigned*>(&amax), __float_as_uint(value));
}

}  // namespace megalith::cuda
