// The threads of a queue, and their working memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "base/arithmetic.h"
#include "tensor/dtype.h"

namespace megalith::cpu {

// Aligned to 256 bytes, on huge pages if it is large. Release it with std::free.
void* allocate_pages(int64_t bytes);

// The hardware, if any, that multiplies bf16 values without widening them first.
enum class Bf16Unit { kNone, kVectors, kAmx };

// Runs a kernel's loops in parallel, and holds its scratch memory.
class KernelContext {
 public:
  explicit KernelContext(int threads, Bf16Unit bf16_unit = Bf16Unit::kNone);
  ~KernelContext();

  int size() const { return threads_; }
  Bf16Unit unit_for(DType type) const {
    return type == DType::kBF16 ? bf16_unit_ : Bf16Unit::kNone;
  }

  // task(index, thread) for each index below `count`, on whichever thread is free. Results must
  // not depend on which: `thread` only picks working memory. Tasks must not throw.
  template <typename Task>
  void for_each(int64_t count, const Task& task) const {
    run(count, &task, [](const void* erased, int64_t index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

  // Calls task(row) for each row, in pieces large enough to be worth a thread.
  template <typename Task>
  void for_each_row(int64_t rows, int64_t width, const Task& task) const {
    const int64_t piece = ceil_div(kPiece, width);
    for_each(ceil_div(rows, piece), [&](int64_t index, int) {
      for (int64_t row = index * piece; row < std::min(rows, (index + 1) * piece); ++row) task(row);
    });
  }

  // task(first, count) over `size` elements. The pieces do not depend on the thread count.
  template <typename Task>
  void for_each_piece(int64_t size, const Task& task) const {
    for_each(ceil_div(size, kPiece), [&](int64_t index, int) {
      task(index * kPiece, std::min(kPiece, size - index * kPiece));
    });
  }

  // Returns scratch memory that is valid until the next call. It grows to the largest request, so
  // only the first step allocates.
  float* scratch(int64_t floats) { return scratch_.grow(floats); }
  // The same in other memory, for operands that one kernel makes for another.
  float* operand_scratch(int64_t floats) { return operands_.grow(floats); }

  static constexpr int64_t kPiece = 1 << 15;

 private:
  struct Scratch {
    float* grow(int64_t floats);

    std::unique_ptr<void, void (*)(void*)> data{nullptr, std::free};
    int64_t size = 0;
  };

  void run(int64_t count, const void* task, void (*call)(const void*, int64_t, int)) const;

  int threads_;
  Bf16Unit bf16_unit_;
  std::unique_ptr<class ThreadPool> pool_;
  Scratch scratch_, operands_;
};

}  // namespace megalith::cpu
