// Gemma 4's per-layer embeddings, which give each layer a small input of its own. Those inputs lie
// in Batch::shared, and the tensor ranks divide each of them.
#pragma once

#include "model/layers/linear.h"
#include "model/layers/norm.h"
#include "model/layers/token_matrix.h"

namespace megalith {

// Makes all the inputs: (rmsnorm(W·x / sqrt(hidden size)) + a second embedding · sqrt(size)) /
// sqrt(2), where x is the first embedding. It saves nothing for the backward pass.
class PerLayerEmbedding {
 public:
  explicit PerLayerEmbedding(const LayerContext& context);
  bool is_trained(const Pass& pass) const { return projection_.needs_input(pass); }

  void forward(const Pass& pass, ConstTensor x) const;
  void backward(const Pass& pass, ConstTensor x, Tensor dx) const;

 private:
  HeadColumns inputs_in(Tensor matrix) const { return {matrix, 0, spec_.layers(), size_}; }
  // This rank's columns, in a matrix that has those of all ranks.
  HeadColumns own_columns(const Pass& pass, Tensor all) const {
    return {all, pass.tensor.rank() * size_, spec_.layers(), size_, spec_.per_layer_size};
  }
  float token_scale(const Pass& pass) const {
    return pass.rounded(std::sqrt(spec_.per_layer_size));
  }
  HeadColumns project(const Pass& pass, ConstTensor x, const Linear::Saved& s) const;

  const ModelSpec& spec_;
  int64_t size_;  // Of one layer's input, on this rank.
  float projection_scale_;
  TokenMatrix tokens_;
  ColumnLinear projection_;
  HeadNorm norm_;
};

// Ends a block: y = x + norm(W_out · (gelu(W_gate · x) · this layer's input)).
class PerLayerBranch {
 public:
  struct Saved {
    Tensor x;  // For the block to write.
    Tensor logits, branch, stats;
    Linear::Saved gate, out;
  };

  PerLayerBranch(const LayerContext& context, int64_t layer);
  Saved reserve(const Pass& pass) const;

  void forward(const Pass& pass, const Saved& s, Tensor y) const;
  // Returns dx, in the scratch arena.
  ConstTensor backward(const Pass& pass, const Saved& s, ConstTensor dy) const;

 private:
  HeadColumns input_in(Tensor shared) const { return {shared, layer_ * size_, 1, size_}; }
  Tensor gated(const Pass& pass, const Saved& s) const;

  int64_t layer_, hidden_size_, size_;
  ColumnLinear gate_;
  RowLinear out_;
  Norm norm_;
};

}  // namespace megalith
