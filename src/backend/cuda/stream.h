// A CUDA stream with its working memory.
#pragma once

#include <cuda_runtime.h>

#include "backend/backend.h"

namespace megalith::cuda {

// Fails with the runtime's words for `status`, and what was being done.
void check(cudaError_t status, const char* doing);

// Each thread has its own current card, the first unless it says otherwise. So whatever a thread
// may be the first to call begins with this.
void use_card(int card);

// A stream of high priority is given multiprocessors first as they come free.
enum class Priority { kNormal, kHigh };

class Stream {
 public:
  explicit Stream(int card, Priority priority = Priority::kNormal);
  Stream(const Stream&) = delete;
  ~Stream();

  cudaStream_t handle() const { return handle_; }
  int card() const { return card_; }

  std::shared_ptr<Event> record();
  void wait_for(Event& event);

  // Valid for the work queued before the next call. It grows to the largest request, and a
  // rehearsal makes them all before the first step.
  void* scratch(int64_t bytes);

  // In a rehearsal an operation plans and takes its memory, and queues nothing.
  bool rehearsing = false;

 private:
  int card_;
  cudaStream_t handle_ = nullptr;
  void* scratch_ = nullptr;
  int64_t scratch_bytes_ = 0;
};

void* allocate_on_device(int64_t bytes);

}  // namespace megalith::cuda
