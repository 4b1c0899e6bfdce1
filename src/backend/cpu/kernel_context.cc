#include "backend/cpu/kernel_context.h"

#include <sys/mman.h>

#include "backend/cpu/thread_pool.h"
#include "base/error.h"
#include "base/strings.h"

namespace megalith::cpu {

void* allocate_pages(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : 256, std::max<int64_t>(bytes, 1)) != 0) {
    throw Error(Status::kFailed, cause::kHostOom,
                fmt::format("cannot allocate {}; free some memory or raise `ulimit -v`",
                            human_bytes(bytes)));
  }
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

KernelContext::KernelContext(int threads, Bf16Unit bf16_unit)
    : threads_(threads), bf16_unit_(bf16_unit), pool_(std::make_unique<ThreadPool>(threads)) {}
KernelContext::~KernelContext() = default;

void KernelContext::run(int64_t count, const void* task, ThreadPool::Call call) const {
  pool_->run(count, task, call);
}

float* KernelContext::Scratch::grow(int64_t floats) {
  if (floats > size) {
    size = 0;
    data.reset();
    data.reset(allocate_pages(floats * int64_t{sizeof(float)}));
    size = floats;
  }
  return static_cast<float*>(data.get());
}

}  // namespace megalith::cpu
