// Elements of untyped memory, for the stand-ins of NVIDIA's libraries.
#pragma once

#include "tensor/dtype.h"

namespace emulation {

inline double read(const void* data, megalith::DType type, int64_t index) {
  using namespace megalith;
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
