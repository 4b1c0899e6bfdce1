// A world whose collectives end as late as they may, for the CPU back end. Until one is joined,
// what it writes holds NaNs, and any change to what it reads or writes fails the test. So a missing
// join shows every time, and not only when a race is lost.
#pragma once

#include <cstring>
#include <deque>

#include "comm/world.h"
#include "support/helpers.h"

namespace megalith {

class LateGroup final : public Group {
 public:
  explicit LateGroup(std::unique_ptr<Group> inner)
      : Group(inner->place()), inner_(std::move(inner)) {}
  ~LateGroup() override { EXPECT_TRUE(open_.empty()) << "a collective was never joined"; }

 private:
  // A stretch of memory that a collective has, with what must be in it now and at the end.
  struct Claim {
    int64_t number;
    std::span<char> memory;
    std::string now, result;
  };
  struct End final : Event {
    End(LateGroup& group, int64_t number) : group(group), number(number) {}
    void wait() override { group.end_up_to(number); }

    LateGroup& group;
    int64_t number;
  };
  using Touched = std::vector<std::pair<ConstTensor, bool>>;  // With whether it is written.

  Touched touched(const collective::AllReduce& c) const { return {{c.values, true}}; }
  Touched touched(const collective::ReduceScatter& c) const { return {{c.whole, true}}; }
  Touched touched(const collective::SendRecv& c) const { return {{c.out, false}, {c.in, true}}; }
  Touched touched(const collective::AllToAll& c) const { return {{c.out, false}, {c.in, true}}; }
  Touched touched(const collective::AllGather& c) const {
    Touched parts;
    for (int i = 0; i < size(); ++i) parts.emplace_back(c.whole.part({i, size()}), i != rank());
    return parts;
  }
  static std::span<char> bytes_of(ConstTensor t) {
    return {const_cast<char*>(t.data<char>()), size_t(t.bytes())};
  }

  std::shared_ptr<Event> submit(const Collective& collective, Queue& queue) override {
    const Touched tensors = std::visit([this](const auto& c) { return touched(c); }, collective);
    // A group's own collectives may follow each other in the same memory.
    int64_t needed = 0;
    for (const Claim& claim : open_) {
      for (const auto& [tensor, written] : tensors) {
        const std::span<char> memory = bytes_of(tensor);
        if (memory.data() < claim.memory.data() + claim.memory.size() &&
            claim.memory.data() < memory.data() + memory.size() &&
            (written || claim.now != claim.result)) {
          needed = claim.number;
        }
      }
    }
    end_up_to(needed);

    inner_->run(collective, queue);
    ++count_;
    for (const auto& [tensor, written] : tensors) {
      const std::span<char> memory = bytes_of(tensor);
      const std::string result(memory.begin(), memory.end());
      if (written) std::ranges::fill(memory, '\xFF');
      open_.push_back({count_, memory, {memory.begin(), memory.end()}, result});
    }
    return std::make_shared<End>(*this, count_);
  }

  void end_up_to(int64_t number) {
    for (; !open_.empty() && open_.front().number <= number; open_.pop_front()) {
      const Claim& claim = open_.front();
      EXPECT_TRUE(std::ranges::equal(claim.memory, claim.now)) << "written before it was joined";
      std::ranges::copy(claim.result, claim.memory.begin());
    }
  }

  std::unique_ptr<Group> inner_;
  std::deque<Claim> open_;
  int64_t count_ = 0;
};

class LateWorld final : public World {
 public:
  explicit LateWorld(World& inner) : inner_(inner) {}

  Group& host() override { return inner_.host(); }
  std::vector<std::string> gather(const std::string& text) override { return inner_.gather(text); }
  std::unique_ptr<World> for_background(std::string_view name) override {
    return inner_.for_background(name);
  }
  void abort_job(const Error& error) override { inner_.abort_job(error); }
  std::unique_ptr<Group> make_group(std::string_view name, const std::vector<int>& members,
                                    Backend& device) override {
    return std::make_unique<LateGroup>(inner_.make_group(name, members, device));
  }

 private:
  World& inner_;
};

}  // namespace megalith
