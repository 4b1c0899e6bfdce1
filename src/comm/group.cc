#include "comm/group.h"

#include "base/timeline.h"

namespace megalith {
namespace {

// A queue for the host itself, on which all work is already complete.
class HostQueue final : public ImmediateQueue {
  void submit(const Op&) override { MEGALITH_CHECK(false); }
};

int64_t others_parts(ConstTensor whole, int ranks) { return whole.bytes() / ranks * (ranks - 1); }

int64_t sent(const collective::AllReduce& c, int ranks) {
  return 2 * others_parts(c.values, ranks);
}
int64_t sent(const collective::ReduceScatter& c, int ranks) { return others_parts(c.whole, ranks); }
int64_t sent(const collective::AllGather& c, int ranks) { return others_parts(c.whole, ranks); }
int64_t sent(const collective::SendRecv& c, int) { return c.out.bytes(); }
int64_t sent(const collective::AllToAll& c, int ranks) { return others_parts(c.out, ranks); }

}  // namespace

void AsyncWork::add(const AsyncWork& other) {
  ends_.insert(ends_.end(), other.ends_.begin(), other.ends_.end());
}

void AsyncWork::join(Queue& queue) {
  for (const auto& [event, name] : std::exchange(ends_, {})) {
    const bool is_timed = Timeline::is_recording();
    const Timeline::Mark mark(name);
    queue.wait_for(event);
    if (is_timed) queue.wait();
  }
}

AsyncWork Group::start(const Collective& collective, Queue& queue) {
  constexpr std::array kWaits{"Wait for all-reduce", "Wait for reduce-scatter",
                              "Wait for all-gather", "Wait for a neighbour", "Wait for all-to-all"};
  static_assert(kWaits.size() == std::variant_size_v<Collective>);
  if (size() == 1) {
    if (const auto* c = std::get_if<collective::AllToAll>(&collective))
      queue.run(op::Copy{c->out, c->in});
    return {};
  }
  const char* name = kWaits[collective.index()];
  const Timeline::Mark mark(name);
  return {submit(collective, queue), name};
}

void Group::run(const Collective& collective) {
  HostQueue host;
  run(collective, host);
}

std::shared_ptr<Event> DryGroup::submit(const Collective& collective, Queue&) {
  bytes_sent_ += std::visit([this](const auto& c) { return sent(c, size()); }, collective);
  return nullptr;
}

}  // namespace megalith
