#include "backend/cpu/team.h"

#include <omp.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "base/error.h"
#include "base/strings.h"

namespace megalith::cpu {
namespace {

// Softmax tails and Adam's moments decay into subnormals, which cost many x86 processors a
// hundred cycles each: a run would slow down as it learnt. Arm takes them at full speed.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushResults | kFlushInputs); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushInputs = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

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

float* Team::scratch(int64_t floats) {
  if (floats > scratch_floats_) {
    scratch_floats_ = 0;
    scratch_.reset();
    scratch_.reset(allocate_pages(floats * int64_t{sizeof(float)}));
    scratch_floats_ = floats;
  }
  return static_cast<float*>(scratch_.get());
}

void Team::run(int64_t count, const void* task, void (*call)(const void*, int64_t, int)) const {
#pragma omp parallel num_threads(threads_) if (count > 1)
  {
    [[maybe_unused]] const FlushSubnormals flush;
#pragma omp for schedule(dynamic) nowait
    for (int64_t index = 0; index < count; ++index) call(task, index, omp_get_thread_num());
  }
}

}  // namespace megalith::cpu
