#include "backend/cuda/stream.h"

#include "base/error.h"
#include "base/strings.h"

namespace megalith::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  const std::string_view id = status == cudaErrorMemoryAllocation   ? cause::kGpuOom
                              : status == cudaErrorECCUncorrectable ? cause::kGpuHardwareFault
                                                                    : cause::kNone;
  throw Error(Status::kFailed, id,
              fmt::format("CUDA failed while {}: {} ({}); look at `nvidia-smi` and `dmesg`", doing,
                          cudaGetErrorString(status), cudaGetErrorName(status)));
}

void* allocate_on_device(int64_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    throw Error(
        Status::kRefused, cause::kGpuOom,
        fmt::format("the GPU has {} free and {} more is needed; lower --micro-batch-size or "
                    "--seq-length, or stop the other jobs on it",
                    human_bytes(int64_t(free)), human_bytes(bytes)));
  }
  check(status, "allocating memory");
  return data;
}

Stream::Stream() {
  check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "making a stream");
}

// A destructor can do nothing about a failure, and the wait before it has reported any.
Stream::~Stream() {
  cudaFree(scratch_);
  cudaStreamDestroy(handle_);
}

void* Stream::scratch(int64_t bytes) {
  if (bytes > scratch_bytes_) {
    check(cudaStreamSynchronize(handle_), "waiting for the GPU");
    check(cudaFree(scratch_), "freeing memory");
    scratch_ = nullptr;
    scratch_bytes_ = 0;
    scratch_ = allocate_on_device(bytes);
    scratch_bytes_ = bytes;
  }
  return scratch_;
}

}  // namespace megalith::cuda
