// Process groups. A single rank is a group of size one, whose collectives do nothing.
#pragma once

#include <utility>

#include "backend/backend.h"
#include "backend/collectives.h"

namespace megalith {

// A collective or a copy in flight. Until it is joined, nothing else may write its inputs or touch
// its outputs.
class AsyncWork {
 public:
  AsyncWork() = default;
  AsyncWork(std::shared_ptr<Event> end, const char* name) {
    if (end) ends_.push_back({std::move(end), name});
  }

  void add(const AsyncWork& other);  // It then stands for both.
  // Makes all later work on `queue` wait for this operation.
  void join(Queue& queue);

 private:
  struct End {
    std::shared_ptr<Event> event;
    const char* name;  // Of the wait, in a profile.
  };
  std::vector<End> ends_;
};

// A handle for all the copies submitted to `queue` so far.
inline AsyncWork copies_of(Queue& queue) { return {queue.record(), "Wait for a copy"}; }

// A set of ranks that run collectives together, like PyTorch's ProcessGroup.
class Group {
 public:
  explicit Group(Partition place) : place_(place) {}
  Group(const Group&) = delete;
  virtual ~Group() = default;

  Partition place() const { return place_; }
  int rank() const { return place_.index; }
  int size() const { return place_.count; }

  // Declares this rank's send/recv peers, so that a transport can allocate its buffers before free
  // memory is measured. All members call it, and each peer must list this rank too.
  virtual void expect_send_recv(std::span<const int> /*peers*/) {}

  // Starts after the work already on `queue`, and overlaps with later work. A group's collectives
  // run one at a time, in order. The call may block until the collective ends, so the ranks must
  // use the same order across all their groups.
  [[nodiscard]] AsyncWork start(const Collective& collective, Queue& queue);
  void run(const Collective& collective, Queue& queue) { start(collective, queue).join(queue); }
  // A blocking collective, for a group over host memory.
  void run(const Collective& collective);

 private:
  // Returns an event that `queue` can wait for, or null if the collective has already finished.
  virtual std::shared_ptr<Event> submit(const Collective& collective, Queue& queue) = 0;

  Partition place_;
};

// A group that has a rank and a size but sends nothing, for single-rank jobs and for planning.
class DryGroup final : public Group {
 public:
  using Group::Group;

  // The bytes that this rank would have sent with a ring algorithm since the last call.
  int64_t take_bytes_sent() { return std::exchange(bytes_sent_, 0); }

 private:
  std::shared_ptr<Event> submit(const Collective& collective, Queue& queue) override;

  int64_t bytes_sent_ = 0;
};

}  // namespace megalith
