// The building blocks of the CUDA kernels. A thread works on eight adjacent elements of a row at a
// time: one 128-bit access in a 16-bit type, two in fp32, and one Philox call for their dropout.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "backend/cuda/kernels.h"
#include "base/arithmetic.h"

namespace megalith::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kBlock = 256;  // Threads, unless a kernel says otherwise.
inline constexpr int kBlockWarps = kBlock / kWarp;

struct Vec8 {
  float values[8];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// The eight values f(0) to f(7). Constant indices keep them in registers.
template <typename F>
__device__ __forceinline__ Vec8 eight(const F& f) {
  return {{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}};
}
__device__ inline Vec8 operator+(Vec8 a, Vec8 b) {
  return eight([&](int i) { return a[i] + b[i]; });
}
__device__ inline Vec8 operator*(Vec8 a, Vec8 b) {
  return eight([&](int i) { return a[i] * b[i]; });
}
__device__ inline Vec8 operator*(Vec8 a, float b) {
  return eight([&](int i) { return a[i] * b; });
}
__device__ inline float sum_of(Vec8 a) {
  return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
}

// Eight columns of a row; fewer at its end.
struct Part {
  int64_t at;
  int count;
};

// for (const Part p : Parts{width, first, every}) visits every `every`th part from the `first`.
struct Parts {
  int64_t width, index = 0, every = 1;

  __device__ bool empty() const { return 8 * index >= width; }
  __device__ Parts begin() const { return *this; }
  __device__ int64_t end() const { return width; }
  __device__ bool operator!=(int64_t end) const { return 8 * index < end; }
  __device__ void operator++() { index += every; }
  __device__ Part operator*() const {
    return {8 * index, width - 8 * index < 8 ? int(width - 8 * index) : 8};
  }
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline void narrow(float value, float& to) { to = value; }
__device__ inline void narrow(float value, __nv_bfloat16& to) { to = __float2bfloat16_rn(value); }
__device__ inline void narrow(float value, __half& to) { to = __float2half_rn(value); }

// Elements of type T, seen as fp32. If kAligned, every part is whole and on a 16-byte boundary.
template <typename T, bool kAligned>
class RowOf {
 public:
  using Floats = RowOf<float, kAligned>;

  __device__ explicit RowOf(T* data) : data_(data) {}
  __device__ explicit RowOf(ConstTensor tensor, int64_t row = 0)
      : data_(reinterpret_cast<T*>(tensor.address()) + row * tensor.columns()) {}

  __device__ RowOf operator+(int64_t offset) const { return RowOf(data_ + offset); }
  __device__ float at(int64_t column) const { return widen(data_[column]); }
  __device__ static Vec8 rounded(Vec8 values) {
    return eight([&](int i) {
      T stored;
      narrow(values[i], stored);
      return widen(stored);
    });
  }
  __device__ void set_at(int64_t column, float value) const { narrow(value, data_[column]); }

  // Values past the part's count are 0.
  __device__ Vec8 operator[](Part p) const {
    if constexpr (kAligned) {
      const Packed packed = *reinterpret_cast<const Packed*>(data_ + p.at);
      return eight([&](int i) { return widen(packed.elements[i]); });
    } else {
      return eight([&](int i) { return i < p.count ? at(p.at + i) : 0.0F; });
    }
  }

  __device__ void set(Part p, Vec8 values) const {
    if constexpr (kAligned) {
      Packed packed;
      for (int i = 0; i < 8; ++i) narrow(values[i], packed.elements[i]);
      // nvcc may break a plain assignment into 32-bit stores. It leaves this one whole.
      uint4 words[sizeof packed / sizeof(uint4)];
      memcpy(words, &packed, sizeof packed);
      auto* to = reinterpret_cast<uint4*>(data_ + p.at);
      for (const uint4& word : words) __stwb(to++, word);
    } else {
      for (int i = 0; i < 8; ++i) {
        if (i < p.count) set_at(p.at + i, values[i]);
      }
    }
  }

 private:
  struct alignas(16) Packed {
    T elements[8];
  };
  T* data_;
};

// `index` counts the heads of all tokens.
template <typename Row, bool kWritable>
__device__ Row head_of(const HeadsView<kWritable>& heads, int64_t index) {
  return Row(heads.matrix) + heads.offset(index);
}

// cap · tanh(x / cap), or x itself if the cap is 0.
__device__ inline float soft_capped(float x, float cap) {
  return cap > 0 ? cap * tanhf(x / cap) : x;
}
// Its derivative, given its result. -inf gives 0.
__device__ inline float soft_cap_slope(float capped, float cap) {
  return cap > 0 ? fmaxf(1 - (capped / cap) * (capped / cap), 0) : 1;
}

__device__ inline int32_t id_at(ConstTensor ids, int64_t index) {
  return reinterpret_cast<const int32_t*>(ids.address())[index];
}
__device__ inline void set_id_at(Tensor ids, int64_t index, int64_t value) {
  reinterpret_cast<int32_t*>(ids.address())[index] = int32_t(value);
}
__device__ inline float& float_at(ConstTensor floats, int64_t index = 0) {
  return reinterpret_cast<float*>(floats.address())[index];
}

__device__ inline int lane() { return int(threadIdx.x) % kWarp; }
__device__ inline int warp_in_block() { return int(threadIdx.x) / kWarp; }
__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t global_warp() { return global_thread() / kWarp; }

// The part of [rows, width] that is this thread's, in a grid from grid_for_parts().
struct ThreadPart {
  int64_t row;
  Part part;
};
__device__ inline ThreadPart thread_part(int64_t width) {
  const int64_t parts = ceil_div(width, 8), row = global_thread() / parts;
  return {row, *Parts{width, global_thread() - row * parts}};
}

// All lanes take part, and all get the result. The order is fixed.
__device__ inline float warp_sum(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
__device__ inline float warp_max(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The same over a whole block. `neutral` changes no result of `over_warp`.
template <typename OverWarp>
__device__ float over_block(float value, float neutral, const OverWarp& over_warp) {
  __shared__ float of_warps[kWarp];
  value = over_warp(value);
  __syncthreads();  // An earlier call may still be reading.
  if (lane() == 0) of_warps[warp_in_block()] = value;
  __syncthreads();
  return over_warp(lane() < int(blockDim.x) / kWarp ? of_warps[lane()] : neutral);
}
__device__ inline float block_sum(float value) {
  return over_block(value, 0, [](float v) { return warp_sum(v); });
}
__device__ inline float block_max(float value) {
  return over_block(value, -INFINITY, [](float v) { return warp_max(v); });
}

__device__ inline RandomKey key_of(const Dropout& dropout) {
  RandomKey key = dropout.key;
  if (dropout.step) key.step += uint32_t(id_at(dropout.step, 0));
  return key;
}

// What dropout multiplies columns 8·block to 8·block + 7 of a row by.
__device__ inline Vec8 dropout_factors(const Dropout& dropout, int64_t row, int64_t block,
                                       int64_t head = 0) {
  const auto words =
      draw(key_of(dropout), dropout.first_block + block, dropout.first_token + row, head);
  return eight([&](int i) {
    return (words[i / 2] >> (i % 2 * 16) & 0xFFFF) < dropout.threshold() ? 0.0F : dropout.scale();
  });
}

// One part of op::DropoutAdd.
template <typename Row>
__device__ void dropout_add_part(const op::DropoutAdd& op, int64_t row, Part p) {
  Vec8 value = Row(op.branch, row)[p];
  if (op.dropout) value = value * dropout_factors(op.dropout, row, p.at / 8);
  Row(op.out, row).set(p, op.residual ? Row(op.residual, row)[p] + value : value);
}

// The rest is for the host.

// Whether each size is a multiple of 8, and each tensor starts on a 16-byte boundary.
inline bool aligned(std::initializer_list<int64_t> sizes,
                    std::initializer_list<ConstTensor> tensors) {
  uintptr_t stray = 0;
  for (const int64_t size : sizes) stray |= size % 8;
  for (const ConstTensor& tensor : tensors) stray |= tensor.address() % 16;
  return stray == 0;
}

// The same for each head.
inline bool aligned(std::initializer_list<ConstHeadColumns> all) {
  for (const ConstHeadColumns& x : all) {
    if (!aligned({x.matrix.columns(), x.first, x.size, x.step}, {x.matrix})) return false;
  }
  return true;
}

// These call visit<Row>() with the RowOf that fits.
template <bool kAligned = true, typename Visit>
void with_aligned_rows(DType type, const Visit& visit) {
  if (type == DType::kBF16) return visit.template operator()<RowOf<__nv_bfloat16, kAligned>>();
  if (type == DType::kF16) return visit.template operator()<RowOf<__half, kAligned>>();
  visit.template operator()<RowOf<float, kAligned>>();
}
template <typename Visit>
void with_rows(DType type, bool is_aligned, const Visit& visit) {
  is_aligned ? with_aligned_rows(type, visit) : with_aligned_rows<false>(type, visit);
}

struct Grid {
  int64_t blocks;
  int threads = kBlock;
};
inline Grid grid_for_parts(int64_t rows, int64_t width) {
  return {ceil_div(rows * ceil_div(width, 8), kBlock)};
}
inline Grid grid_for_warps(int64_t warps) { return {ceil_div(warps, kBlockWarps)}; }

template <typename... Parameters, typename... Arguments>
void launch(Stream& stream, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  MEGALITH_CHECK(grid.blocks <= INT32_MAX);
  if (stream.preparing || grid.blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(unsigned(grid.threads));
  config.stream = stream.handle();
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace megalith::cuda
