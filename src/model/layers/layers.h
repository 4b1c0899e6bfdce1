// The norm, MLP and self-attention layers that a transformer block is made of.
#pragma once

#include "model/layers/linear.h"

namespace megalith {

// LayerNorm or RMSNorm. Only `stats`, two numbers for each token, is saved for the backward pass,
// because y is cheap to recompute.
class Norm {
 public:
  Norm(ParamTable& table, const std::string& name, const NormSpec& spec, int64_t size);
  Tensor reserve_stats(const Pass& pass) const;

  void forward(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const;
  // Computes the residual sum `add.out` and normalises it, in one fused operation.
  void forward(const Pass& pass, const op::DropoutAdd& add, Tensor stats, Tensor y) const;
  // dx = d_residual, if there is one, plus the gradient through the norm.
  void backward(const Pass& pass, ConstTensor x, ConstTensor stats, ConstTensor dy,
                ConstTensor d_residual, Tensor dx) const;

 private:
  op::Norm operation(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const;

  NormSpec spec_;
  Param gain_, bias_;
};

// The standard deviations of the initial weights. `output` is for the projections that write to the
// residual stream, which start smaller.
struct Init {
  float input, output;
};

// The feed-forward layer: a column-parallel projection, an activation, and a row-parallel one.
class Mlp {
 public:
  struct Saved {
    Tensor projected;  // The activation of this is recomputed, not saved.
    Linear::Saved up, down;
  };

  Mlp(ParamTable& table, const std::string& name, const ModelSpec& model, Init init, int64_t layer);
  Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const { return up_.needs_input(pass); }

  // y = residual + dropout(mlp(x))
  void forward(const Pass& pass, ConstTensor x, const Saved& s, const Residual& residual,
               Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy, Tensor dx) const;

 private:
  const MlpSpec& spec_;
  int64_t intermediate_size_;  // This rank's part of the intermediate size.
  ColumnLinear up_;
  RowLinear down_;
};

// Causal self-attention with its QKV and output projections. The tensor ranks divide its heads.
class SelfAttention {
 public:
  struct Saved {
    Tensor projected;  // QKV before the QK norm. Without that norm it is `qkv`.
    Tensor qkv, mixed, log_sums;
    Linear::Saved qkv_linear, out_linear;
  };

  SelfAttention(ParamTable& table, const std::string& name, const ModelSpec& model, Init init,
                int64_t layer);
  Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const { return qkv_.needs_input(pass); }

  void forward(const Pass& pass, ConstTensor x, Dropout dropout, const Saved& s, Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, Dropout dropout, const Saved& s, ConstTensor dy,
                Tensor dx) const;

 private:
  op::Attention attention(const Pass& pass, Dropout dropout, const Saved& s) const;

  const AttentionSpec& spec_;
  float epsilon_;
  Partition layer_;  // This layer's index, and the model's number of layers.
  Heads heads_;      // The heads on this tensor rank.
  ColumnLinear qkv_;
  RowLinear out_;
  Param query_gain_, key_gain_;
};

}  // namespace megalith
