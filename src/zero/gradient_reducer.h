// Reduces gradients across ranks and moves them to where ZeRO or offload stores them. Each unit's
// reduction overlaps the backward pass of the next unit.
#pragma once

#include "comm/mesh.h"
#include "params/store.h"

namespace megalith {

// Tracks the gradient buffers of one rank through a step's backward passes.
class GradientReducer {
 public:
  GradientReducer(const ParamStore& params, const Mesh& mesh);

  // Starts copying the offloaded gradients of the next unit to the device while the current one
  // runs.
  void prefetch(int unit);
  // Call these before and after a unit's backward pass. `last` marks the step's last micro-batch.
  void begin(int unit);
  void end(int unit, bool last);

  // Completes all reductions. Adds to `squares`, [1] fp32, the squares of the gradients that this
  // rank is responsible for, so that the ranks together count each gradient once.
  void finish(Tensor squares);

 private:
  // A gradient buffer on the device: a window that units share, or one unit's own buffer.
  struct Staging {
    int unit = -1;
    bool open = false;  // True while layers accumulate into it; false while it is being reduced.
    // While open, the prefetch into it. Otherwise its reduction and its copy to the host.
    AsyncWork traffic;
  };
  Staging& staging_of(int unit) { return stagings_[windowed_ ? params_.window_of(unit) : unit]; }
  std::span<const Bucket> trained_buckets(int unit) const;
  void open(int unit);
  void keep_shards(int unit, Queue& queue) const;
  void vacate(Staging& staging, Queue& queue);
  void sum_over_copies(Tensor gradient, Partition shard) const;
  bool sum_across_the_model(const Bucket& bucket, const LocalShard& gradient, Tensor squares) const;

  const ParamStore& params_;
  const Mesh& mesh_;
  Queue& queue_;
  bool windowed_, offloaded_;
  std::vector<Staging> stagings_;
  std::vector<bool> has_sum_;  // By unit: an earlier micro-batch of this step has added to it.
};

}  // namespace megalith
