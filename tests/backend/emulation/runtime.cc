#include <ucontext.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

#include "controls.h"
#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

Controls controls;

namespace {

[[noreturn]] void die(const char* why) {
  std::fprintf(stderr, "CUDA emulation: %s, in block %u\n", why, blockIdx.x);
  std::abort();
}

struct Fiber {
  ucontext_t context{};
  std::vector<char> memory;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  unsigned thread = 0;
};

// Apart, because compilers take its caller's variables for clobbered.
[[gnu::noinline]] void capture(ucontext_t& context) { getcontext(&context); }

struct Barrier {
  std::vector<Fiber*> waiting;
  unsigned round = 0;
  uint32_t values[2][32] =
      {};  // Two rounds, since a fast lane starts the next before all have read.
};

// Runs the threads of one block. A fiber that finishes a thread starts the next, so a kernel with
// no barriers needs no switches.
class Scheduler {
 public:
  void run_block(const std::function<void()>& thread) {
    thread_ = &thread;
    started_ = finished_ = 0;
    current_ = &host_;
    yield();
    if (finished_ != blockDim.x)
      die("some threads wait at a barrier or shuffle that others never reach");
  }

  void wait(Barrier& barrier, size_t parties) {
    if (barrier.waiting.size() + 1 < parties) {
      barrier.waiting.push_back(current_);
      return yield();
    }
    ++barrier.round;
    ready_.insert(ready_.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }

  Barrier block, warps[32];

 private:
  static void enter();

  void work() {
    while (true) {
      while (started_ < blockDim.x) {
        // Alternate blocks run backwards, so that a missing barrier cannot hide behind one order.
        const unsigned index = started_++;
        threadIdx.x = current_->thread = blockIdx.x % 2 ? blockDim.x - 1 - index : index;
        (*thread_)();
        ++finished_;
      }
      idle_.push_back(current_);
      yield();
    }
  }

  Fiber* idle_fiber() {
    if (!idle_.empty()) {
      Fiber* fiber = idle_.back();
      idle_.pop_back();
      return fiber;
    }
    Fiber& fiber = fibers_.emplace_back();
    fiber.memory.resize(64 << 10);
    fiber.stack = fiber.memory.data();
    fiber.stack_bytes = fiber.memory.size();
    capture(fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.memory.data(), .ss_size = fiber.memory.size()};
    makecontext(&fiber.context, enter, 0);
    fiber.context.uc_stack = {};  // Or ASan forgets the stack's red zones at every switch.
    return &fiber;
  }

  // Woken threads go first, so one warp runs as far ahead of the others as the barriers allow.
  void yield() {
    Fiber* next = &host_;
    if (!ready_.empty()) {
      next = ready_.front();
      ready_.pop_front();
    } else if (started_ < blockDim.x) {
      next = idle_fiber();
    }
    previous_ = current_;
    current_ = next;
    __sanitizer_start_switch_fiber(&fake_stack_, next->stack, next->stack_bytes);
    [[maybe_unused]] void* const mine = fake_stack_;
    swapcontext(&previous_->context, &next->context);
    __sanitizer_finish_switch_fiber(mine, &previous_->stack, &previous_->stack_bytes);
    threadIdx.x = current_->thread;
  }

  const std::function<void()>* thread_ = nullptr;
  unsigned started_ = 0, finished_ = 0;
  Fiber host_, *current_ = nullptr, *previous_ = nullptr;
  std::deque<Fiber> fibers_;
  std::deque<Fiber*> ready_;
  std::vector<Fiber*> idle_;
  void* fake_stack_ = nullptr;
};

Scheduler scheduler;

void Scheduler::enter() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.previous_->stack,
                                  &scheduler.previous_->stack_bytes);
  scheduler.work();
}

}  // namespace

void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  if (counted_instead(1)) return;
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  gridDim = grid;
  blockDim = block;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) scheduler.run_block(thread);
}

const uint32_t* exchange(unsigned mask, uint32_t value) {
  if (mask != ~0U) die("only whole warps are emulated");
  Barrier& warp = scheduler.warps[threadIdx.x / 32];
  uint32_t* values = warp.values[warp.round % 2];
  values[threadIdx.x % 32] = value;
  scheduler.wait(warp, 32);
  return values;
}

}  // namespace emulation

void __syncthreads() { emulation::scheduler.wait(emulation::scheduler.block, blockDim.x); }

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (bytes > emulation::controls.free_bytes || posix_memalign(data, 256, bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  ++std::atomic_ref(emulation::controls.allocations);
  std::memset(*data, 0xFF, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = emulation::controls.free_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t stream) {
  if (!emulation::counted_instead(1)) std::memcpy(to, from, bytes);
  return emulation::note_work(stream);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  using emulation::controls;
  *properties = {"Emulated H100", controls.sm / 10, controls.sm % 10, controls.free_bytes};
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = emulation::controls.driver_version;
  return cudaSuccess;
}
