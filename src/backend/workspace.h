// A queue and all the memory that a job will use, allocated once.
// A job runs twice: first in a dry workspace, whose arenas only count, and then in a real one of
// exactly the sizes counted. So the plan cannot drift from the code.
#pragma once

#include <array>

#include "backend/attention_memory.h"
#include "backend/backend.h"
#include "tensor/arena.h"

namespace megalith {

// The size in bytes of each of a workspace's arenas.
struct MemoryPlan {
  int64_t state = 0, activations = 0, scratch = 0, host = 0;

  int64_t device() const { return state + activations + scratch; }
  int64_t total() const { return device() + host; }
  bool operator==(const MemoryPlan&) const = default;
};

// Owns a job's queues and its four arenas.
class Workspace {
 public:
  enum class Notes { kOperations, kNone };
  // Makes a dry workspace. It records the operations that it is given, which only a real workspace
  // made from it needs.
  explicit Workspace(Notes notes = Notes::kOperations);
  // Makes a real workspace. Refuses a plan that does not fit, and ends the message with `advice`.
  // The operations are prepared first, so that their working memory is counted and the first step
  // builds nothing. `check` runs after that, when the kernels are chosen and the memory is still
  // free.
  Workspace(Backend& backend, const MemoryPlan& plan, std::string_view advice,
            std::span<const Op> operations = {}, const std::function<void()>& check = {});
  Workspace(Backend& backend, const Workspace& dry, std::string_view advice,
            const std::function<void()>& check = {})
      : Workspace(backend, dry.peaks(), advice, dry.noted_, check) {}
  ~Workspace();

  bool is_dry() const { return dry_; }
  bool is_on_gpu() const { return backend_ && backend_->is_gpu(); }
  Queue& queue() const { return *queue_; }
  // A synchronous CPU queue, for work on tensors in host memory.
  Queue& host_queue();
  // A queue for copies into `destination`, which overlap computation. The next work that it is
  // given starts after all the work already in queue().
  Queue& copy_queue(Memory destination);
  MemoryPlan peaks() const {
    return {state.peak(), activations.peak(), scratch.peak(), host.peak()};
  }
  // For a dry workspace: the operations that it recorded, and attention's memory for them on a GPU.
  std::span<const Op> noted() const { return noted_; }
  const AttentionMemory& attention_memory() const { return attention_memory_; }

  int host_threads = 1;
  std::function<void(const Op&)> observer;  // A dry workspace shows it each operation. Optional.

  Arena state = Arena::counting(Memory::kDevice);        // Lives as long as the job.
  Arena activations = Arena::counting(Memory::kDevice);  // From a forward pass to its backward.
  Arena scratch = Arena::counting(Memory::kDevice);      // Within one call.
  Arena host = Arena::counting(Memory::kHost);           // Staging buffers, and offloaded state.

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
