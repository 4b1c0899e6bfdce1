// A queue and all the memory that a job will use, taken once.
//
// A job runs twice: first in a dry workspace, whose arenas only count, and then in a real one of
// exactly the sizes counted. So the plan cannot drift from the code.
#pragma once

#include <array>

#include "backend/attention_memory.h"
#include "backend/backend.h"
#include "tensor/arena.h"

namespace megalith {

struct MemoryPlan {
  int64_t state = 0, activations = 0, scratch = 0, host = 0;

  int64_t device() const { return state + activations + scratch; }
  int64_t total() const { return device() + host; }
  bool operator==(const MemoryPlan&) const = default;
};

class Workspace {
 public:
  enum class Notes { kOperations, kNone };
  // Dry. It notes the operations, unless no real workspace will be made from it.
  explicit Workspace(Notes notes = Notes::kOperations);
  // Refuses a plan that does not fit, and ends the message with `advice`. The operations are
  // rehearsed first, so that what they need is counted and the first step builds nothing. `check`
  // runs after that, when their kernels are chosen and the memory is still free.
  Workspace(Backend& backend, const MemoryPlan& plan, std::string_view advice,
            std::span<const Op> operations = {}, const std::function<void()>& check = {});
  Workspace(Backend& backend, const Workspace& dry, std::string_view advice,
            const std::function<void()>& check = {})
      : Workspace(backend, dry.peaks(), advice, dry.noted_, check) {}
  ~Workspace();

  bool is_dry() const { return dry_; }
  bool is_on_gpu() const { return backend_ && backend_->is_gpu(); }
  Queue& queue() const { return *queue_; }
  // The CPU's, for work on what lies in host memory. It is done with each operation at once.
  Queue& host_queue();
  // A queue for copies into that memory, which run beside the arithmetic. What it is given next
  // starts after all that queue() has been given.
  Queue& copy_queue(Memory destination);
  MemoryPlan peaks() const {
    return {state.peak(), activations.peak(), scratch.peak(), host.peak()};
  }
  // Of a dry workspace: what it was asked to run, and what that would need on a GPU.
  std::span<const Op> noted() const { return noted_; }
  const AttentionMemory& attention_memory() const { return attention_memory_; }

  int host_threads = 1;

  Arena state = Arena::counting(Memory::kDevice);        // Lives as long as the job.
  Arena activations = Arena::counting(Memory::kDevice);  // From a forward pass to its backward.
  Arena scratch = Arena::counting(Memory::kDevice);      // Within one call.
  Arena host = Arena::counting(Memory::kHost);           // Copies' ends, and offloaded state.

 private:
  bool dry_ = false;
  Backend* backend_ = nullptr;
  std::vector<Op> noted_;
  AttentionMemory attention_memory_;
  std::array<Buffer, 4> buffers_;
  std::unique_ptr<Queue> queue_, host_queue_;
  std::array<std::unique_ptr<Queue>, 2>
      copy_queues_;  // By Memory: the bus carries both ways at once.
};

}  // namespace megalith
