// A CUDA stream with its working memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace megalith::cuda {

// Fails with the runtime's words for `status`, and what was being done.
void check(cudaError_t status, const char* doing);

class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  ~Stream();

  cudaStream_t handle() const { return handle_; }

  // Valid for the work queued before the next call. It grows to the largest request, and a
  // rehearsal makes them all before the first step.
  void* scratch(int64_t bytes);

  // In a rehearsal an operation plans and takes its memory, and queues nothing.
  bool rehearsing = false;

 private:
  cudaStream_t handle_ = nullptr;
  void* scratch_ = nullptr;
  int64_t scratch_bytes_ = 0;
};

void* allocate_on_device(int64_t bytes);

}  // namespace megalith::cuda
