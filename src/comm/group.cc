#include "comm/group.h"

namespace megalith {
namespace {

// Stands for the host itself, which has done all that it was asked to.
class HostQueue final : public ImmediateQueue {
  void submit(const Op&) override { MEGALITH_CHECK(false); }
};

int64_t others_parts(ConstTensor whole, int ranks) { return whole.bytes() / ranks * (ranks - 1); }

int64_t sent(const collective::AllReduce& c, int ranks) {
  return 2 * others_parts(c.values, ranks);
}
int64_t sent(const collective::ReduceScatter& c, int ranks) { return others_parts(c.whole, ranks); }
int64_t sent(const collective::AllGather& c, int ranks) { return others_parts(c.whole, ranks); }
int64_t sent(const collective::Exchange& c, int) { return c.out.bytes(); }

}  // namespace

void Group::run(const Collective& collective) {
  HostQueue host;
  run(collective, host);
}

std::shared_ptr<Event> DryGroup::submit(const Collective& collective, Queue&) {
  bytes_sent_ += std::visit([this](const auto& c) { return sent(c, size()); }, collective);
  return nullptr;
}

}  // namespace megalith
