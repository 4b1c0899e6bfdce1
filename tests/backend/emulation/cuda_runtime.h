// Enough of CUDA, on the CPU, to run the back end's own sources unchanged. Blocks run one after
// another. A block's threads are fibers, each running until it meets a barrier or a shuffle. Host
// threads may each use a card, and their kernels take turns.
#pragma once

#include <math.h>  // NOLINT: device code calls expf and its kin unqualified.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define CUDART_VERSION 13000

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);
// Waits for the whole warp, and returns what each lane brought.
const uint32_t* exchange(unsigned mask, uint32_t value);
}  // namespace emulation

void __syncthreads();
inline void __syncwarp() { emulation::exchange(~0U, 0); }
inline float __shfl_xor_sync(unsigned mask, float value, int step) {
  const uint32_t* lanes = emulation::exchange(mask, std::bit_cast<uint32_t>(value));
  return std::bit_cast<float>(lanes[threadIdx.x % 32 ^ step]);
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint32_t* lanes = emulation::exchange(mask, vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] << lane;
  return votes;
}
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline void atomicMax(unsigned* word, unsigned value) {
  unsigned old = 0;
  std::memcpy(&old, word, sizeof old);
  if (value > old) std::memcpy(word, &value, sizeof value);
}
struct [[gnu::may_alias]] alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline void __stwb(uint4* to, uint4 value) { *to = value; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
// As the hardware does them, with their loss of accuracy.
#define __expf(x) exp2f((x)*1.44269504F)
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126F ? 0 : a * (1 / b); }
// NOLINTEND(bugprone-reserved-identifier)
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = float(sin(M_PI * x));
  *cosine = float(cos(M_PI * x));
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorECCUncorrectable,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle
};
enum { cudaMemcpyDefault, cudaStreamNonBlocking, cudaEventDisableTiming, cudaHostAllocDefault };
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;
struct cudaFuncAttributes {};
struct cudaDeviceProp {
  char name[256];
  int major, minor;
  size_t totalGlobalMem;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulation {
inline thread_local int current_card = 0;
// Work is done as it is queued. This keeps its place in the streams' order, and checks the card.
cudaError_t note_work(cudaStream_t stream);
}  // namespace emulation

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096 &&
                (std::is_trivially_copyable_v<Parameters> && ...));
  if (config->gridDim.x == 0 || config->blockDim.x == 0 || config->blockDim.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  emulation::run_grid(config->gridDim, config->blockDim, [&] { kernel(arguments...); });
  return emulation::note_work(config->stream);
}

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, cudaStream_t);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDriverGetVersion(int* version);
inline cudaError_t cudaHostAlloc(void** data, size_t bytes, int) { return cudaMalloc(data, bytes); }
inline cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }
inline const char* cudaGetErrorString(cudaError_t) { return "emulated error"; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaErrorEmulated"; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, auto) { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaSetDevice(int gpu);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventDestroy(cudaEvent_t event);
// There is never anything to wait for. The strict back end tests the host's waits.
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
