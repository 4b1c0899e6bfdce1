// How a job is spread over its ranks. The layout never changes the maths.
#pragma once

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"

namespace megalith {

// The half-open range [first, end).
struct Span {
  int64_t first = 0, end = 0;

  int64_t size() const { return end - first; }
  bool empty() const { return end <= first; }
  Span within(Span other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
  Span part(Partition share) const {
    const int64_t start = first + share.first(size());
    return {start, start + share.size(size())};
  }
};

// The axes of the mesh of ranks. The first four are independent, and are in Megatron's order, which
// keeps a tensor group on one node.
enum class Axis {
  kTensor,
  kContext,  // These ranks divide the tokens of a micro-batch.
  kData,
  kStage,
  kReplica,  // The context and data ranks together. They hold the same weights, but for experts.
  // The replicas again, divided another way: those that hold different experts, and the same ones.
  kExpert,
  kExpertReplica,
};

// A rank's position along each axis.
struct MeshCoordinate {
  Partition tensor, context, data, stage, replica, expert, expert_replica;

  Partition replica_of(bool experts) const { return experts ? expert_replica : replica; }
};

// The parallelism of a job: the size of each axis, and what is sharded or offloaded.
struct Layout {
  int tensor = 1, data = 1, pipeline = 1, context = 1;
  int expert = 1;  // It divides replicas(), and takes no ranks of its own.

  bool sequence_parallel = false;  // Tensor ranks split the tokens between the linear layers.
  bool overlap = false;            // Those matmuls run in chunks that overlap their collectives.

  // What the replicas shard: 1 the optimizer state, 2 also the gradients, 3 also the weights.
  int zero_stage = 0;
  bool offload_optimizer = false, offload_weights = false;

  // The model's units form chunks, which are assigned to the stages round-robin. These are the
  // first units of all chunks but the first.
  std::vector<int> split_points;

  // The most working memory for a rank's experts. With more tokens they take turns.
  int64_t expert_bytes = int64_t{4} << 30;

  int replicas() const { return context * data; }
  int ranks() const { return tensor * replicas() * pipeline; }
  // How many ranks lie along an axis, and how far apart their numbers are.
  struct Extent {
    int size, stride;
  };
  Extent extent(Axis axis) const {
    const Extent extents[] = {{tensor, 1},
                              {context, tensor},
                              {data, tensor * context},
                              {pipeline, tensor * replicas()},
                              {replicas(), tensor},
                              {expert, tensor},
                              {replicas() / expert, tensor * expert}};
    return extents[int(axis)];
  }
  Partition place_of(int rank, Axis axis) const {
    return {rank / extent(axis).stride % extent(axis).size, extent(axis).size};
  }
  MeshCoordinate place_of(int rank) const {
    using enum Axis;
    const auto along = [&](Axis axis) { return place_of(rank, axis); };
    return {along(kTensor),  along(kContext), along(kData),         along(kStage),
            along(kReplica), along(kExpert),  along(kExpertReplica)};
  }
  // The rank that has this index along the axis, and is otherwise where `rank` is.
  int moved(int rank, Axis axis, int64_t index) const {
    return rank + (int(index) - place_of(rank, axis).index) * extent(axis).stride;
  }
  int first_rank_of(int stage) const { return moved(0, Axis::kStage, stage); }

  int chunks() const { return int(split_points.size()) + 1; }
  Span units_of(int chunk, int units) const {
    return {chunk == 0 ? 0 : split_points[chunk - 1],
            chunk == chunks() - 1 ? units : split_points[chunk]};
  }
  int stage_of(int unit) const {
    return int(std::ranges::upper_bound(split_points, unit) - split_points.begin()) % pipeline;
  }
};

}  // namespace megalith
