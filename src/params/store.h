// The memory of a ParamTable's weights, gradients and optimizer state on one rank. This file says
// where each tensor lies, and zero/ moves data between them.
#pragma once

#include "backend/workspace.h"
#include "params/table.h"

namespace megalith {

// The range of a bucket's elements that this rank stores, in device or host memory.
struct LocalShard {
  Tensor values;
  int64_t first = 0;

  Span span() const { return {first, first + values.size()}; }
  Tensor at(Span part) const { return values.slice(part.first - first, part.size()); }
};

// The tensors of one BucketLayout on this rank.
struct Bucket {
  const BucketLayout* layout = nullptr;
  // The full tensors on the device, which the layers read and accumulate into. If ZeRO or offload
  // stores the state elsewhere, these lie in a window: a buffer that several units use in turn.
  Tensor weights, gradients;
  std::array<LocalShard, kRoles>
      shards;              // By Role. All roles but the weight share one span and one memory.
  Tensor updated_weights;  // Where the optimizer writes the new weights for that span.

  const LocalShard& operator[](Role role) const { return shards[int(role)]; }
};

// The bytes of a rank's model state on the device, by category.
struct StateBytes {
  int64_t weights = 0, gradients = 0, optimizer = 0;
};

// Allocates this rank's buckets, and gives the layers views of their weights and gradients.
class ParamStore {
 public:
  // Everything starts as zero. Padding rows and gaps get no gradient, and so stay zero.
  ParamStore(const ParamTable& table, Workspace& workspace);

  // These return the parameter in its stored shape. An absent parameter gives an absent tensor.
  ConstTensor weight(Param param) const;
  Tensor gradient(Param param) const { return whole(param, &Bucket::gradients); }
  ConstScaled scaled_weight(Param param) const;  // With its scales, if it is stored in FP8.
  FourBitMatrix four_bit_weight(Param param) const {
    return {weight(param), codebook_, table_.four_bit_row(param)};
  }

  // The scales of all the weights that this stage stores in FP8, and one weight's range of them.
  // ZeRO does not shard them.
  Tensor scales() const { return scales_; }
  Span scales_of(Param param) const { return scale_spans_[table_.position(param).fp8_index]; }

  const ParamTable& table() const { return table_; }
  Workspace& workspace() const { return workspace_; }
  const StateBytes& bytes() const { return bytes_; }

  // This rank's buckets, in the table's order.
  const std::vector<Bucket>& buckets() const { return buckets_; }
  std::span<const Bucket> buckets_of(int unit) const;
  const Bucket* bucket_of(Param param) const;  // Null if it is mapped, or another stage has it.

  bool sharded(Role role) const;   // Whether each replica stores only its own shard.
  bool windowed(Role role) const;  // Whether the weights or the gradients lie in windows.
  // Returns a unit's window. Units that are needed together or in succession never share one.
  int window_of(int unit) const;
  static constexpr int kWindows = 4;

  // Which tensor holds a parameter's most precise value: the master, or the weight if it is frozen.
  Role source_role(Param param) const {
    return table_[param].frozen() ? Role::kWeight : Role::kMaster;
  }

 private:
  using Windows = std::array<Tensor, kWindows>;

  Tensor whole(Param param, Tensor Bucket::*buffer) const;
  Tensor zeros(DType type, int64_t size, bool on_host, int64_t& tally);
  Windows take_windows(Role role);
  void take_scales();
  void take_codebook();
  Bucket take_bucket(const BucketLayout& layout, Tensor weights, Tensor gradients);

  const ParamTable& table_;
  Workspace& workspace_;
  StateBytes bytes_;
  std::vector<Bucket> buckets_;
  Tensor scales_, codebook_;
  std::vector<Span> scale_spans_;
};

}  // namespace megalith
