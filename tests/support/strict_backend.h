// The CPU back end, made as unforgiving as a GPU:
//
//   - the host cannot read or write device memory, and trying is a segmentation fault;
//   - queued work runs only when something waits for it, so a missing wait reads stale bytes;
//   - new memory is full of NaNs.
//
// With hasty copies, a queue that only ever copies and fills runs at once, ahead of the others.
// Then a copy that does not wait for the arithmetic shows too.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <map>

#include "backend/cpu/cpu_backend.h"

namespace megalith {

class StrictBackend final : public Backend {
 public:
  enum class Copies { kLazy, kHasty };
  explicit StrictBackend(Copies copies = Copies::kLazy) : copies_(copies) {}

  std::string describe() const override { return "strict " + cpu_->describe(); }
  int64_t free_bytes() const override { return cpu_->free_bytes(); }

  Buffer allocate(int64_t bytes, Memory memory) override {
    const size_t size = std::max<int64_t>(bytes, 1);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MEGALITH_CHECK(data != MAP_FAILED);
    std::memset(data, 0xFF, size);
    if (memory == Memory::kDevice) {
      device_blocks_[data] = size;
      mprotect(data, size, PROT_NONE);
    }
    return {data, bytes, memory, [this, size](void* block) {
              device_blocks_.erase(block);
              munmap(block, size);
            }};
  }

  std::unique_ptr<Queue> make_queue() override { return std::make_unique<LazyQueue>(*this); }

  int64_t host_waits() const { return host_waits_; }

 private:
  class LazyQueue;

  struct Point final : Event {
    Point(LazyQueue& queue, int64_t position) : queue(queue), position(position) {}
    void wait() override {
      ++queue.backend.host_waits_;
      queue.backend.run_to(*this);
    }

    LazyQueue& queue;
    int64_t position;
  };

  class LazyQueue final : public Queue {
   public:
    explicit LazyQueue(StrictBackend& backend)
        : backend(backend),
          cpu_(backend.cpu_->make_queue()),
          hasty_(backend.copies_ == Copies::kHasty) {}

    std::shared_ptr<Event> record() override {
      return std::make_shared<Point>(*this, done_ + std::ssize(pending_));
    }
    void wait_for(const std::shared_ptr<Event>& event) override {
      pending_.emplace_back([point = std::static_pointer_cast<Point>(event)] {
        point->queue.run_to(point->position);
      });
    }
    void run_to(int64_t position) {
      for (; done_ < position; ++done_, pending_.pop_front()) pending_.front()();
    }

    StrictBackend& backend;

   private:
    void submit(const Op& op) override {
      pending_.emplace_back([this, op] { cpu_->run(op); });
      hasty_ &= std::holds_alternative<op::Copy>(op) || std::holds_alternative<op::Fill>(op);
      if (hasty_) backend.run_to({*this, done_ + std::ssize(pending_)});
    }

    std::unique_ptr<Queue> cpu_;
    bool hasty_;
    std::deque<std::function<void()>> pending_;
    int64_t done_ = 0;
  };

  void run_to(const Point& point) {
    for (const auto& [data, size] : device_blocks_) mprotect(data, size, PROT_READ | PROT_WRITE);
    point.queue.run_to(point.position);
    for (const auto& [data, size] : device_blocks_) mprotect(data, size, PROT_NONE);
  }

  Copies copies_;
  std::unique_ptr<Backend> cpu_ = make_cpu_backend({2, "test"});
  std::map<void*, size_t> device_blocks_;
  int64_t host_waits_ = 0;
};

}  // namespace megalith
