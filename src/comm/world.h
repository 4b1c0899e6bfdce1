// The world: all the ranks of a job.
#pragma once

#include <algorithm>

#include "comm/group.h"

namespace megalith {

// One rank's handle on the job, which creates its process groups and can abort it.
class World {
 public:
  virtual ~World() = default;

  // The group of all ranks, over host memory.
  virtual Group& host() = 0;
  int rank() { return host().rank(); }
  int size() { return host().size(); }

  // Creates a group over `device`'s memory. All `members` call this, creating their groups in the
  // same order. `name`, such as "tensor", appears in messages. The group must not outlive the
  // device or the world.
  virtual std::unique_ptr<Group> make_group(std::string_view name, const std::vector<int>& members,
                                            Backend& device) = 0;

  // The same ranks with a host group of their own, for one other thread. Every rank calls this. It
  // makes no groups, and must not outlive this world.
  virtual std::unique_ptr<World> for_background(std::string_view name) = 0;

  // All-gathers one string from each rank. It is meant for small, infrequent messages.
  virtual std::vector<std::string> gather(const std::string& text) = 0;

  // Records the current step, for failure reports.
  virtual void note_step(int64_t) {}

  // Ends the whole job with one report, because this rank cannot continue and others may be waiting
  // for it. It returns only in a job of one rank. Call it before the stack unwinds, since a
  // collective may still be writing to this rank's memory.
  virtual void abort_job(const Error&) {}
};

// A world that sends nothing: by default a single rank, or else one rank of a planned job.
class DryWorld : public World {
 public:
  explicit DryWorld(Partition place = {}) : host_(place) {}

  Group& host() override { return host_; }
  std::unique_ptr<Group> make_group(std::string_view, const std::vector<int>& members,
                                    Backend&) override {
    const auto index = std::ranges::find(members, rank()) - members.begin();
    return std::make_unique<DryGroup>(Partition{int(index), int(members.size())});
  }
  std::unique_ptr<World> for_background(std::string_view) override {
    return std::make_unique<DryWorld>(host_.place());
  }
  std::vector<std::string> gather(const std::string& text) override {
    return std::vector<std::string>(size(), text);
  }

 private:
  DryGroup host_;
};

inline World& alone() {
  static DryWorld world;
  return world;
}

}  // namespace megalith
