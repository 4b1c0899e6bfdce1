// Tensor cores, for TF32. A warp's first lane holds each whole fragment, and the others hold none.
#pragma once

#include "base/error.h"
#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };
namespace precision {
struct tf32;
}

template <typename Use, int kM, int kN, int kK, typename T, typename Layout = row_major>
struct fragment {
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? kK : kM;
  static constexpr int kColumns = std::is_same_v<Use, matrix_a> ? kK : kN;

  // Where an element lies in memory, which must be aligned as the real instructions want.
  auto& in_memory(auto* data, unsigned stride, int index) const {
    MEGALITH_CHECK(reinterpret_cast<uintptr_t>(data) % 32 == 0 && stride % 4 == 0);
    const int64_t row = index / kColumns, column = index % kColumns;
    return data[std::is_same_v<Layout, row_major> ? row * stride + column : column * stride + row];
  }

  int num_elements = threadIdx.x % 32 == 0 ? kRows * kColumns : 0;
  float x[kRows * kColumns];
};

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is CUDA's.
inline float __float_to_tf32(float value) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & 0xFFFFE000);
}

void fill_fragment(auto& f, float value) { std::fill_n(f.x, f.num_elements, value); }

void load_matrix_sync(auto& f, const float* data, unsigned stride, layout_t = mem_row_major) {
  for (int i = 0; i < f.num_elements; ++i) f.x[i] = f.in_memory(data, stride, i);
}

void store_matrix_sync(float* data, const auto& f, unsigned stride, layout_t) {
  for (int i = 0; i < f.num_elements; ++i) f.in_memory(data, stride, i) = f.x[i];
}

void mma_sync(auto& d, const auto& a, const auto& b, const auto& c) {
  for (int i = 0; i < d.num_elements; ++i) {
    float sum = c.x[i];
    for (int k = 0; k < 8; ++k) sum += a.x[i / 16 * 8 + k] * b.x[k * 16 + i % 16];
    d.x[i] = sum;
  }
}

}  // namespace nvcuda::wmma
