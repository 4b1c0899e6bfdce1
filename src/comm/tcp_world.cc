#include "comm/tcp_world.h"

#include <numeric>

#include "comm/transport/groups.h"

namespace megalith {
namespace {

std::unique_ptr<Coordinator> coordinate(const Rendezvous& rendezvous) {
  raise_limits();
  return rendezvous.place.index == 0 ? std::make_unique<Coordinator>(rendezvous) : nullptr;
}

// Rank 0 connects to itself over loopback, since a host cannot always reach its own public name.
Channel call_coordinator(Rendezvous rendezvous, const Coordinator* ours) {
  if (ours) {
    rendezvous.host = "127.0.0.1";
    rendezvous.ports = {ours->port()};
  }
  return find_coordinator(rendezvous);
}

std::vector<std::string> gather_texts(Group& host, const std::string& text) {
  const auto all_gather = [&](auto& parts) {
    const auto bytes = int64_t(std::span(parts).size_bytes());
    host.run(collective::AllGather{Tensor::on_host(parts.data(), DType::kU8, bytes)});
  };
  std::vector<size_t> sizes(host.size(), text.size());
  all_gather(sizes);
  const size_t longest = std::ranges::max(sizes);
  std::string padded(longest * host.size(), '\0');
  padded.replace(longest * host.rank(), text.size(), text);
  all_gather(padded);

  std::vector<std::string> texts;
  texts.reserve(sizes.size());
  for (const size_t size : sizes) texts.push_back(padded.substr(longest * texts.size(), size));
  return texts;
}

class BackgroundWorld final : public DryWorld {
 public:
  explicit BackgroundWorld(std::unique_ptr<Group> host) : group_(std::move(host)) {}

  Group& host() override { return *group_; }
  std::vector<std::string> gather(const std::string& text) override {
    return gather_texts(*group_, text);
  }

 private:
  std::unique_ptr<Group> group_;
};

}  // namespace

TcpWorld::TcpWorld(Rendezvous rendezvous)
    : rendezvous_(std::move(rendezvous)),
      coordinator_(coordinate(rendezvous_)),
      heartbeat_(rendezvous_, call_coordinator(rendezvous_, coordinator_.get())) {
  std::vector<int> everyone(rendezvous_.place.count);
  std::iota(everyone.begin(), everyone.end(), 0);
  try {
    network_.emplace(heartbeat_.address(),
                     /*may_choose=*/rendezvous_.reach == BindScope::kEverywhere);
    const Heartbeat::Waiting waiting(heartbeat_, "the rendezvous");
    host_ = make_host_group(link(register_group("host", everyone)), heartbeat_);
  } catch (const Error& error) {
    heartbeat_.abort_job(error);
  }
}

std::unique_ptr<Group> TcpWorld::make_group(std::string_view name, const std::vector<int>& members,
                                            Backend& device) {
  Membership membership = register_group(name, members);
  if (members.size() == 1) return std::make_unique<DryGroup>(membership.place);
  const Heartbeat::Waiting waiting(heartbeat_, fmt::format("the making of the {} group", name));
  if (transport_ == Transport::kNccl) {
    auto group = make_nccl_group(std::move(membership), heartbeat_, device);
    if (connected_) std::exchange(connected_, {})();
    return group;
  }
  GlooConnections& links = link(std::move(membership));
  return device.shares_host_memory() ? make_threaded_group(links, heartbeat_)
                                     : make_staged_group(links, heartbeat_, device);
}

std::unique_ptr<World> TcpWorld::for_background(std::string_view name) {
  std::vector<int> everyone(size());
  std::iota(everyone.begin(), everyone.end(), 0);
  Membership membership = register_group(name, everyone);
  membership.is_background = true;
  const Heartbeat::Waiting waiting(heartbeat_, fmt::format("the making of the {} group", name));
  return std::make_unique<BackgroundWorld>(
      make_host_group(link(std::move(membership)), heartbeat_));
}

std::vector<std::string> TcpWorld::gather(const std::string& text) {
  return gather_texts(*host_, text);
}

Membership TcpWorld::register_group(std::string_view name, const std::vector<int>& members) {
  const auto self = std::ranges::find(members, rendezvous_.place.index);
  MEGALITH_CHECK(self != members.end());
  uint64_t digest = 0;
  for (const int member : members) digest = digest * 1'000'003 + member + 1;
  return {.name = std::string(name),
          .key = fmt::format("{:x}.{}", digest, groups_made_[members]++),
          .members = members,
          .place = {int(self - members.begin()), int(members.size())}};
}

GlooConnections& TcpWorld::link(Membership membership) {
  return links_.emplace_back(std::move(membership), *network_, heartbeat_);
}

}  // namespace megalith
