// The state of FP8's delayed scaling: the recent amax of each matmul's input and output gradient.
// A step adds one entry, the largest over its micro-batches and over all ranks. So every rank has
// the same history, recomputation leaves it alone, and a layout changes only its rounding.
#pragma once

#include "formats/stored_tensor.h"
#include "model/model.h"

namespace megalith {

class AmaxHistory {
 public:
  // For a model that does not use delayed scaling, it is empty and does nothing.
  explicit AmaxHistory(const Model& model);

  // For a training step. The first has no history to scale by, so its tensors are measured.
  DelayedAmax for_step() const { return {has_entries_ ? amax_ : Tensor(), seen_}; }
  void queue_update();

  // The contents of a safetensors file with a vector for each tensor, newest entry first. Empty if
  // there is no history.
  std::string save() const;
  // Takes such a file's tensors, for a history of any length. Unless it has every tensor that the
  // model needs, it is not used and the result is false.
  bool load(const StoredTensors& stored);

 private:
  std::vector<std::string> names() const;
  void queue_amax();

  const Model& model_;
  Queue& queue_;
  Tensor seen_, history_, amax_;  // As in op::UpdateAmax.
  bool has_entries_ = false;
};

}  // namespace megalith
