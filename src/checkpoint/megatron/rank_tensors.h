// Collects the tensor- and pipeline-parallel shards of a Megatron-style checkpoint, and joins them.
#pragma once

#include "checkpoint/megatron/names.h"
#include "checkpoint/megatron/torch_adam.h"
#include "checkpoint/source.h"

namespace megalith {

// A model's spec, and the conventions with which its trainer stores the tensors.
struct Architecture {
  ModelSpec spec;  // Its vocabulary size is replaced by the embedding's number of rows.
  DropoutProbabilities dropout;
  RowOrder qkv = RowOrder::kByGroup, mlp = RowOrder::kParts;
  bool zero_centered_gamma = false;  // --apply-layernorm-1p
  bool summed_biases = false;        // The ranks' biases of a row-parallel layer must be summed.
};

// Holds the shards of one role, such as the weights, by name and tensor rank.
class RankTensors {
 public:
  RankTensors(std::string origin, int ranks, Role role = Role::kWeight)
      : origin_(std::move(origin)), ranks_(ranks), role_(role) {}

  // Adds one tensor rank's tensors, whose layer 0 is the model's `first_layer`, and likewise for
  // experts. They replace earlier tensors of the same name and rank.
  void add(int rank, const NamedLazyTensors& tensors, int64_t first_layer = 0,
           int64_t first_expert = 0);
  int64_t layers() const { return layers_; }  // One more than the highest layer added so far.

  bool has(const std::string& ours) const { return pieces_.contains(ours); }
  Shape piece_shape(const std::string& ours) const { return pieces(ours)[0].shape(); }

  Weights join_all(const Architecture& architecture, const ParamTable& table) const;
  // Gives `source` its config and its weights.
  void complete(Source& source, Architecture architecture) &&;

 private:
  std::vector<LazyTensor> pieces(const std::string& ours) const;
  LazyTensor join(const Architecture& architecture, const ParamSpec& param) const;
  bool holds_moments() const { return role_ == Role::kExpAvg || role_ == Role::kExpAvgSq; }
  LazyTensor one_of_copies(const std::vector<LazyTensor>& copies, const std::string& name) const;

  std::string origin_;
  int ranks_;
  Role role_;
  int64_t layers_ = 0;
  std::map<std::string, std::map<int, LazyTensor>> pieces_;  // By our name, then by rank.
};

// Collects and joins the shards of Adam's state, as RankTensors does for the weights.
class RankAdam {
 public:
  RankAdam(std::string origin, int ranks) : origin_(std::move(origin)), ranks_(ranks) {}

  void add(Role role, int rank, const NamedLazyTensors& tensors, int64_t first_layer = 0);
  int64_t layers() const;
  AdamState join(const Architecture& architecture, const ParamTable& table,
                 const AdamCounters& counters) const;

 private:
  std::string origin_;
  int ranks_;
  std::map<Role, RankTensors> roles_;
};

// Returns the tensors that are parameters and not buffers.
NamedLazyTensors megatron_weights_among(StoredTensors tensors, const std::string& origin);

}  // namespace megalith
