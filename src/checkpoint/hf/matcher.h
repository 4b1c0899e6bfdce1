// Pairs a model's parameters with the tensors of a Hugging Face folder or of one of our own.
#pragma once

#include "checkpoint/reshard/lazy_tensor.h"

namespace megalith {

// Returns the tensors without buffers such as attention masks, which follow from the config.
NamedLazyTensors weights_among(const StoredTensors& tensors, const std::string& origin);

// The part of a parameter that one tensor of a file holds, in that tensor's order.
LazyTensor as_in_file(const NamedTensor& layout, const LazyTensor& parameter);
LazyTensor from_file(const NamedTensor& layout, const LazyTensor& stored);  // The same in ours.

// Takes tensors by name and checks their shapes, so that every fault is found before any is loaded.
class TensorMatcher {
 public:
  TensorMatcher(NamedLazyTensors tensors, std::string origin, const ModelSpec& spec,
                const ParamTable& table)
      : left_(std::move(tensors)), origin_(std::move(origin)), spec_(spec), table_(table) {}

  bool has(const std::string& name) const { return left_.contains(name); }
  // One tensor for each parameter that is not frozen, by the family's names after `prefix`.
  Weights take(const Naming& naming, const std::string& prefix = "", bool with_buffers = true);
  void require_none_left() const;

 private:
  void split_fused_experts();
  LazyTensor take_one(const NamedTensor& layout, bool tied);
  void drop_tied_head(const LazyTensor& embedding);

  NamedLazyTensors left_;
  std::string origin_;
  const ModelSpec& spec_;
  const ParamTable& table_;
};

// Matches every tensor to a parameter, and refuses if one is missing or left over. An optimizer's
// state has no buffers.
Weights match_weights(NamedLazyTensors tensors, const std::string& origin,
                      const ModelConfig& config, const ParamTable& table, bool with_buffers = true);

}  // namespace megalith
