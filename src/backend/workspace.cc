#include "backend/workspace.h"

#include "backend/cpu/cpu_backend.h"
#include "base/strings.h"

namespace megalith {
namespace {

class DryQueue final : public ImmediateQueue {
 public:
  explicit DryQueue(std::function<void(const Op&)> note) : note_(std::move(note)) {}

 private:
  void submit(const Op& op) override { note_(op); }

  std::function<void(const Op&)> note_;
};

}  // namespace

Workspace::Workspace(Notes notes)
    : dry_(true),
      queue_(std::make_unique<DryQueue>([this, notes](const Op& op) {
        if (notes == Notes::kOperations) noted_.push_back(op);
        if (observer) observer(op);
        if (const auto* backward = std::get_if<op::AttentionBackward>(&op))
          attention_memory_.cover(*backward);
      })),
      host_queue_(std::make_unique<DryQueue>([](const Op&) {})) {}

Workspace::Workspace(Backend& backend, const MemoryPlan& plan, std::string_view advice,
                     std::span<const Op> operations, const std::function<void()>& check)
    : backend_(&backend), queue_(backend.make_queue()) {
  const auto spare_bytes = [&] {
    const int64_t free = backend.free_bytes();
    if (plan.device() <= free) return free - plan.device();
    throw Error(
        Status::kRefused, backend.is_gpu() ? cause::kGpuOom : cause::kHostOom,
        fmt::format("this job needs {} ({} of model state, {} of activations) and only {} "
                    "is free; {}",
                    human_bytes(plan.device()), human_bytes(plan.state),
                    human_bytes(plan.activations + plan.scratch), human_bytes(free), advice));
  };
  queue_->prepare(operations, spare_bytes());
  if (check) check();
  spare_bytes();  // Checks again, now that the kernels have taken their memory.
  buffers_ = {backend.allocate(plan.state, Memory::kDevice),
              backend.allocate(plan.activations, Memory::kDevice),
              backend.allocate(plan.scratch, Memory::kDevice),
              backend.allocate(plan.host, Memory::kHost)};
  state = Arena(buffers_[0].tensor());
  activations = Arena(buffers_[1].tensor());
  scratch = Arena(buffers_[2].tensor());
  host = Arena(buffers_[3].tensor());
}

Queue& Workspace::host_queue() {
  if (!host_queue_) host_queue_ = make_cpu_backend({host_threads})->make_queue();
  return *host_queue_;
}

Queue& Workspace::copy_queue(Memory destination) {
  if (dry_) return *queue_;
  std::unique_ptr<Queue>& copies = copy_queues_[int(destination)];
  if (!copies) copies = backend_->make_queue();
  copies->wait_for(queue_->record());
  return *copies;
}

Workspace::~Workspace() {
  try {
    queue_->wait();  // Queued work must not outlive its memory.
    for (const std::unique_ptr<Queue>& copies : copy_queues_) {
      if (copies) copies->wait();
    }
  } catch (const Error&) {
    // A failed device has been reported already, by the wait that found it.
  }
}

}  // namespace megalith
