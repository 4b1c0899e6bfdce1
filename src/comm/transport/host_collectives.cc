#include "comm/transport/host_collectives.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "base/strings.h"
#include "comm/topology.h"

namespace megalith {
namespace {

using namespace collective;

// The chunk that is received and then added. It fits in the cache, and is large enough to hide a
// round trip.
constexpr int64_t kPieceBytes = 1 << 20;
// Up to this size, latency matters more than bandwidth.
constexpr int64_t kSmallBytes = 64 << 10;

Tensor flat(Tensor tensor) { return tensor.as(tensor.type(), tensor.size()); }

// With these tags, ranks that disagree on a collective hang and are reported, instead of mixing
// their data.
uint64_t tag_of(const Collective& kind, ConstTensor tensor) {
  return uint64_t(tensor.bytes()) << 8 | uint64_t(tensor.type()) << 4 | kind.index();
}

}  // namespace

std::string describe(const Collective& collective, const Membership& membership) {
  const auto whole = [](std::string_view name, ConstTensor tensor) {
    return fmt::format("the {} of {} in {}", name, human_bytes(tensor.bytes()),
                       name_of(tensor.type()));
  };
  std::string what;
  if (const auto* c = std::get_if<AllReduce>(&collective)) what = whole("all-reduce", c->values);
  if (const auto* c = std::get_if<ReduceScatter>(&collective)) {
    what = whole("reduce-scatter", c->whole);
  }
  if (const auto* c = std::get_if<AllGather>(&collective)) what = whole("all-gather", c->whole);
  if (const auto* c = std::get_if<AllToAll>(&collective)) what = whole("all-to-all", c->out);
  if (const auto* c = std::get_if<SendRecv>(&collective)) {
    if (c->out) what = fmt::format("a send to rank {}", membership.members[c->to]);
    if (c->out && c->in) what += " and ";
    if (c->in) what += fmt::format("a receive from rank {}", membership.members[c->from]);
  }
  return fmt::format("{} ({} group)", what, membership.name);
}

void check_contract(const Collective& collective, Partition place) {
  const auto is_member = [&](int rank) { return rank >= 0 && rank < place.count; };
  if (const auto* c = std::get_if<AllReduce>(&collective)) {
    MEGALITH_CHECK(c->maximum ? c->values.type() == DType::kF32 : is_float(c->values.type()));
  }
  if (const auto* c = std::get_if<ReduceScatter>(&collective)) {
    MEGALITH_CHECK(is_float(c->whole.type()) && c->whole.rows() % place.count == 0);
  }
  if (const auto* c = std::get_if<AllGather>(&collective)) {
    MEGALITH_CHECK(c->whole.rows() % place.count == 0);
  }
  if (const auto* c = std::get_if<AllToAll>(&collective)) {
    MEGALITH_CHECK(c->out.rows() % place.count == 0 && c->out.bytes() == c->in.bytes());
  }
  if (const auto* c = std::get_if<SendRecv>(&collective)) {
    MEGALITH_CHECK(!c->out || (is_member(c->to) && c->to != place.index));
    MEGALITH_CHECK(!c->in || (is_member(c->from) && c->from != place.index));
  }
}

HostCollectives::HostCollectives(Connections& links)
    : links_(links),
      rank_(links.membership().place.index),
      size_(links.membership().place.count),
      cpu_(make_cpu_backend({})),
      adder_(cpu_->make_queue()),
      inbox_(cpu_->allocate(kPieceBytes, Memory::kHost)) {
  links.connect(usual_peers(rank_, size_));
}

void HostCollectives::run(const Collective& collective) {
  std::visit([this](const auto& c) { run_one(c); }, collective);
}

void HostCollectives::run_one(const AllReduce& c) {
  const Tensor values = flat(c.values);
  const uint64_t tag = tag_of(c, values);
  if (c.maximum || values.bytes() <= kSmallBytes) {  // Maxima are of scales, which are few.
    for (int64_t at = 0, most = kPieceBytes / 4; at < values.size(); at += most)
      reduce_by_doubling(values.slice(at, std::min(most, values.size() - at)), tag, c.maximum);
    return;
  }
  const int64_t stride = size_ * (kPieceBytes / size_of(values.type()));
  for (int64_t at = 0; at < values.size(); at += stride) {
    const Tensor stretch = values.slice(at, std::min(stride, values.size() - at));
    const auto part = [&](int rank) { return stretch.part({rank, size_}); };
    reduce_round_ring(part, tag);
    gather_round_ring(part, tag);
  }
}

void HostCollectives::run_one(const ReduceScatter& c) {
  const Tensor whole = flat(c.whole);
  const int64_t each = whole.size() / size_, stride = kPieceBytes / size_of(whole.type());
  for (int64_t at = 0; at < each; at += stride) {
    const int64_t count = std::min(stride, each - at);
    reduce_round_ring([&](int rank) { return whole.slice(rank * each + at, count); },
                      tag_of(c, whole));
  }
}

void HostCollectives::run_one(const AllGather& c) {
  gather_round_ring([&](int rank) { return c.whole.part({rank, size_}); }, tag_of(c, c.whole));
}

void HostCollectives::run_one(const SendRecv& c) {
  links_.connect({c.out ? c.to : rank_, c.in ? c.from : rank_});
  links_.transfer(c, tag_of(c, c.out), tag_of(c, c.in));
}

void HostCollectives::run_one(const AllToAll& c) {
  std::memcpy(c.in.part({rank_, size_}).data<char>(), c.out.part({rank_, size_}).data<char>(),
              c.in.bytes() / size_);
  std::vector<int> everyone(size_);
  std::iota(everyone.begin(), everyone.end(), 0);
  links_.connect(everyone);
  for (int hop = 1; hop < size_; ++hop) {
    const int to = behind(size_ - hop), from = behind(hop);
    links_.transfer({c.out.part({to, size_}), to, c.in.part({from, size_}), from},
                    tag_of(c, c.out));
  }
}

// Recursive doubling. Each rank beyond the largest power of two sends its values to a lower rank
// and gets the result back.
void HostCollectives::reduce_by_doubling(Tensor values, uint64_t tag, bool maximum) {
  const int core = int(std::bit_floor(unsigned(size_))), twin = rank_ ^ core;
  const Tensor theirs = inbox_for(values);
  const auto merge = [&](ConstTensor a, ConstTensor b) {
    if (!maximum) return add(a, b, values);
    for (int64_t i = 0; i < values.size(); ++i)
      values.data<float>()[i] = std::max(a.data<float>()[i], b.data<float>()[i]);
  };
  if (rank_ >= core) {
    links_.transfer({.out = values, .to = twin}, tag);
    links_.transfer({.in = values, .from = twin}, tag);
    return;
  }
  if (twin < size_) {
    links_.transfer({.in = theirs, .from = twin}, tag);
    merge(values, theirs);
  }
  for (int bit = 1; bit < core; bit *= 2) {
    const int partner = rank_ ^ bit;
    links_.transfer({values, partner, theirs, partner}, tag);
    // Both sides put the lower rank's operand first, since the sum of two NaNs depends on the
    // order.
    rank_ < partner ? merge(values, theirs) : merge(theirs, values);
  }
  if (twin < size_) links_.transfer({.out = values, .to = twin}, tag);
}

// Part r starts at rank r + 1, grows by one rank's values at each hop, and ends at rank r.
template <typename Parts>
void HostCollectives::reduce_round_ring(const Parts& part, uint64_t tag) {
  for (int hop = 1; hop < size_; ++hop) {
    const Tensor mine = part(behind(hop + 1)), theirs = inbox_for(mine);
    links_.transfer({part(behind(hop)), behind(-1), theirs, behind(1)}, tag);
    add(theirs, mine, mine);
  }
}

template <typename Parts>
void HostCollectives::gather_round_ring(const Parts& part, uint64_t tag) {
  for (int hop = 1; hop < size_; ++hop) {
    links_.transfer({part(behind(hop - 1)), behind(-1), part(behind(hop)), behind(1)}, tag);
  }
}

Tensor HostCollectives::inbox_for(ConstTensor like) const {
  return inbox_.tensor().as(like.type(), like.size());
}

void HostCollectives::add(ConstTensor a, ConstTensor b, Tensor sum) {
  if (sum.size() == 0) return;
  const auto row = [](auto tensor) {
    return decltype(tensor)(tensor.address(), tensor.type(), {1, tensor.size()}, Memory::kDevice);
  };
  adder_->run(op::DropoutAdd{.branch = row(a), .residual = row(b), .out = row(sum)});
}

}  // namespace megalith
