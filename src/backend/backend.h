// The interface of a device: its memory, and queues that run operations on it in order and
// asynchronously, like CUDA streams.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/ops.h"

namespace megalith {

class Communicator;
struct Activity;

// Owns a block of memory. No queued operation may outlive a block that it uses.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, int64_t bytes, Memory memory, std::function<void(void*)> free)
      : data_(data, std::move(free)), bytes_(bytes), memory_(memory) {}

  Tensor tensor() const {
    return {reinterpret_cast<uintptr_t>(data_.get()), DType::kU8, bytes_, memory_};
  }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  int64_t bytes_ = 0;
  Memory memory_ = Memory::kHost;
};

// A point in a queue, like a CUDA event.
class Event {
 public:
  virtual ~Event() = default;
  virtual void wait() = 0;  // Blocks the host until the queue has passed the point.
};

// The least that an operation must do, for profiles and plans.
Activity activity_of(const Op& op);

// Runs operations on a device in the order in which they are submitted.
class Queue {
 public:
  virtual ~Queue() = default;

  void run(const Op& op);

  virtual std::shared_ptr<Event> record() = 0;
  // Work queued from now on starts after `event`, which is another queue's on the same device, or
  // a collective's.
  virtual void wait_for(const std::shared_ptr<Event>& event) = 0;
  // Blocks the host until all queued work is done.
  void wait() { record()->wait(); }

  // Prepares a job's operations without running them: builds their plans and allocates their
  // working memory, or refuses. Where there is a choice of kernels, it keeps within the spare
  // bytes.
  virtual void prepare(std::span<const Op>, int64_t /*spare_bytes*/) {}

 private:
  virtual void submit(const Op& op) = 0;
};

// One device. It allocates memory, and makes queues and communicators.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string describe() const = 0;  // For the log.
  virtual int64_t free_bytes() const = 0;    // Of device memory.
  virtual bool is_gpu() const { return false; }
  // Whether the host may touch device memory, once the queues that use it have been waited for.
  virtual bool shares_host_memory() const { return false; }
  // Whether it multiplies in bf16 much faster than in fp32.
  virtual bool has_fast_bf16() const { return is_gpu(); }
  // Refuses, with its own name, if the device cannot multiply FP8 weights that are scaled so.
  virtual void require_fp8(Scaling) const {}
  virtual double peak_flops(DType) const { return 0; }  // The maker's figure; 0 if unknown.
  // Says why the job last prepared must use a nondeterministic kernel. Empty if it need not.
  virtual std::string why_unrepeatable() const { return {}; }

  // The contents are undefined and aligned to 256 bytes. For a GPU, host memory from here is
  // pinned.
  virtual Buffer allocate(int64_t bytes, Memory memory) = 0;
  virtual std::unique_ptr<Queue> make_queue() = 0;

  // One rank makes a single-use id of raw bytes and sends it to the others. Each then calls
  // connect(), which returns when all have. A device with no collectives of its own refuses both.
  virtual std::string new_communicator_id();
  virtual std::unique_ptr<Communicator> connect(const std::string& id, Partition group_rank);
};

// A synchronous queue: each operation is done when submit() returns, so no event needs a wait.
class ImmediateQueue : public Queue {
 public:
  std::shared_ptr<Event> record() override { return std::make_shared<Past>(); }
  void wait_for(const std::shared_ptr<Event>& event) override { event->wait(); }

 private:
  struct Past : Event {
    void wait() override {}
  };
};

}  // namespace megalith
