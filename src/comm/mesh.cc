#include "comm/mesh.h"

#include <numeric>

namespace megalith {
namespace {

std::unique_ptr<Group> dry_group(const std::vector<int>& members, int rank) {
  const auto index = std::ranges::find(members, rank) - members.begin();
  return std::make_unique<DryGroup>(Partition{int(index), int(members.size())});
}

// The other members of a group whose distance from this rank satisfies `wanted`.
template <typename Wanted>
std::vector<int> others(Partition me, const Wanted& wanted) {
  std::vector<int> peers;
  for (int peer = 0; peer < me.count; ++peer) {
    if (peer != me.index && wanted(std::abs(peer - me.index))) peers.push_back(peer);
  }
  return peers;
}

}  // namespace

template <typename Make>
void Mesh::make_groups(const Make& make) {
  const int rank = world_.rank();
  const auto group = [&](std::string_view name, const std::vector<int>& members) {
    return members.size() == 1 ? dry_group(members, rank) : make(name, members);
  };
  const auto along = [&](Axis axis) {
    std::vector<int> ranks(layout_.extent(axis).size);
    for (int index = 0; int& member : ranks) member = layout_.moved(rank, axis, index++);
    return ranks;
  };
  const std::vector<int> stages = along(Axis::kStage);
  const bool at_an_end = stages.size() > 1 && (rank == stages.front() || rank == stages.back());
  std::vector<int> everyone(layout_.ranks());
  std::iota(everyone.begin(), everyone.end(), 0);

  tensor_ = group("tensor", along(Axis::kTensor));
  context_ = group("context", along(Axis::kContext));
  experts_ = group("expert", along(Axis::kExpert));
  replicas_ = group("data", along(Axis::kReplica));
  // Experts that are not divided share the buckets and the group of the dense weights.
  expert_replicas_ =
      group("expert data", layout_.expert > 1 ? along(Axis::kExpertReplica) : std::vector{rank});
  pipeline_ = group("pipeline", stages);
  ends_ = group("embedding",
                at_an_end ? std::vector{stages.front(), stages.back()} : std::vector{rank});
  all_ = group("world", everyone);
}

Mesh::Mesh(const Layout& layout, World& world, Backend& device)
    : layout_(layout), place_(layout.place_of(world.rank())), world_(world) {
  MEGALITH_CHECK(layout.ranks() == world.size());
  make_groups([&](std::string_view name, const std::vector<int>& members) {
    return world.make_group(name, members, device);
  });
  // Each peer costs NCCL hundreds of MiB. The other groups never send or receive.
  const bool all_to_all = layout.sequence_parallel && layout.overlap;
  const bool ring = layout.chunks() > layout.pipeline;
  tensor_->expect_send_recv(others(place_.tensor, [&](int) { return all_to_all; }));
  context_->expect_send_recv(others(place_.context, [](int) { return true; }));
  pipeline_->expect_send_recv(others(place_.stage, [&](int distance) {
    return distance == 1 || (ring && distance == layout.pipeline - 1);
  }));
}

Mesh::Mesh(const Layout& layout, int rank)
    : layout_(layout),
      place_(layout.place_of(rank)),
      dry_world_(std::make_unique<DryWorld>(Partition{rank, layout.ranks()})),
      world_(*dry_world_) {
  make_groups(
      [&](std::string_view, const std::vector<int>& members) { return dry_group(members, rank); });
}

const Mesh& Mesh::single() {
  static const Mesh mesh({}, 0);
  return mesh;
}

}  // namespace megalith
