#include "backend/workspace.h"

#include "base/strings.h"

namespace megalith {

Workspace::Workspace() : queue_(std::make_unique<DryQueue>()) {}

Workspace::Workspace(Backend& backend, const MemoryPlan& plan, std::string_view advice)
    : queue_(backend.make_queue()) {
  if (const int64_t free = backend.free_bytes(); plan.device() > free) {
    throw Error(
        Status::kRefused, backend.out_of_memory_cause(),
        fmt::format("this job needs {} ({} of model state, {} of activations) and only {} "
                    "is free; {}",
                    human_bytes(plan.device()), human_bytes(plan.state),
                    human_bytes(plan.activations + plan.scratch), human_bytes(free), advice));
  }
  buffers_ = {backend.allocate(plan.state, Memory::kDevice),
              backend.allocate(plan.activations, Memory::kDevice),
              backend.allocate(plan.scratch, Memory::kDevice),
              backend.allocate(plan.host, Memory::kHost)};
  state = Arena(buffers_[0].tensor());
  activations = Arena(buffers_[1].tensor());
  scratch = Arena(buffers_[2].tensor());
  host = Arena(buffers_[3].tensor());
}

Workspace::~Workspace() {
  try {
    queue_->wait();  // Queued work must not outlive its memory.
  } catch (const Error&) {
    // A failed device has been reported already, by the wait that found it.
  }
}

}  // namespace megalith
