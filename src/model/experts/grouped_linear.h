// A linear layer for each of a rank's experts, on rows that are sorted by expert. Each may have a
// LoRA adapter. Tensor ranks divide the layers as they would a column- or a row-parallel one, and
// their partial results are the caller's to sum.
#pragma once

#include "model/layers/lora.h"

namespace megalith {

class GroupedLinear {
 public:
  // `shape` is that of one expert's layer.
  GroupedLinear(const LayerContext& context, const LinearShape& shape, int64_t experts,
                int64_t layer);
  const Fp8Settings* fp8(const Pass& pass) const;  // Null if its matmuls are not in FP8.
  bool is_trained(const Pass& pass) const {
    return lora_a_ || !pass.params.table()[weight_].frozen();
  }

  // `weights` is optional, and multiplies each row's bias as it has already multiplied its x.
  void forward(const Pass& pass, const op::SortByExpert& order, ConstTensor x, Tensor y,
               ConstTensor weights = {}) const;
  // These three make up the backward pass. The first adds to d_weights.
  void bias_backward(const Pass& pass, const op::SortByExpert& order, Tensor dy,
                     ConstTensor weights = {}, Tensor d_weights = {}) const;
  void input_gradient(const Pass& pass, const op::SortByExpert& order, ConstTensor dy,
                      Tensor dx) const;
  void add_gradients(const Pass& pass, const op::SortByExpert& order, ConstTensor x,
                     ConstTensor dy) const;

 private:
  void multiply(const Pass& pass, op::GroupedMatMul matmul, bool is_adapter = false) const;
  // Returns scale · x·Aᵀ or scale · dy·B, in the scratch arena.
  ConstTensor to_low_rank(const Pass& pass, const op::SortByExpert& order, ConstTensor rows,
                          bool is_gradient) const;

  const ModelSpec& model_;
  int64_t layer_;
  bool adds_bias_;  // Only the first tensor rank adds one that they do not divide.
  Param weight_, bias_, lora_a_, lora_b_;
};

}  // namespace megalith
