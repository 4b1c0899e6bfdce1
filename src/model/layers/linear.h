// Linear layers with Megatron's tensor parallelism. A column-parallel layer is followed by a
// row-parallel one, so that what lies between the two needs no communication.
#pragma once

#include "model/layers/lora.h"
#include "model/layers/quantizer.h"

namespace megalith {

// What the two kinds of layer share: one rank's shard of a weight, its adapters, and its matmuls.
class Linear {
 public:
  struct Saved {
    Tensor low;                      // The adapters' low-rank activations.
    Tensor input_amax, weight_amax;  // In FP8.
  };
  Saved reserve(const Pass& pass) const;

  // Whether the backward pass reads x. A frozen weight's does not.
  bool needs_input(const Pass& pass) const { return adapters_ || is_trained(pass); }

 protected:
  Linear(const LayerContext& context, const LinearShape& shape);

  bool is_trained(const Pass& pass) const { return !pass.params.table()[weight_].frozen(); }
  Quantizer input_quantizer(const Pass& pass, const Saved& s) const;
  Quantizer gradient_quantizer(const Pass& pass) const;
  // In a decoding pass this may return a 4-bit weight as it is, which only run_forward() takes.
  ConstScaled forward_weight(const Pass& pass, const Saved& s) const;
  void run_forward(const Pass& pass, const op::MatMul& matmul) const;
  ConstScaled backward_weight(const Pass& pass, const Saved& s) const;
  // x and dy come from Quantizer::columns(). The bias's gradient is the sum of `bias_dy`'s rows.
  void add_gradients(const Pass& pass, const ConstScaled& x, const ConstScaled& dy,
                     ConstTensor bias_dy) const;

  Param weight_, bias_;
  Adapters adapters_;

 private:
  bool is_four_bit(const Pass& pass) const {
    return pass.params.table()[weight_].type == DType::k4Bit;
  }
  ConstScaled dense_weight(const Pass& pass) const;
};

// The residual stream that a layer's output is added to, after dropout.
struct Residual {
  ConstTensor stream;
  Dropout dropout;
};

// `next` below is an operation that follows the matmul. A plain activation is fused into it when a
// single matmul produces the whole result.

// A linear layer whose output features are sharded. It maps the residual stream to this rank's
// output features, for every token.
class ColumnLinear : public Linear {
 public:
  ColumnLinear(const LayerContext& context, const LinearShape& shape) : Linear(context, shape) {}

  void forward(const Pass& pass, ConstTensor x, const Saved& s, Tensor y,
               std::optional<Op> next = {}) const;
  void backward(const Pass& pass, ConstTensor x, const Saved& s, const ConstScaled& dy,
                Tensor dx) const;

  // The operation that makes dy directly in FP8, if there is one and nothing needs more bits.
  std::optional<op::Quantize> fuse_cast(const Pass& pass,
                                        const op::ActivationBackward& makes_dy) const;
};

// A small linear layer that every tensor rank holds whole, and never in FP8 or in 4 bits. x and y
// have this rank's rows of the residual stream.
class ReplicatedLinear {
 public:
  ReplicatedLinear(const LayerContext& context, const LinearShape& shape)
      : whole_(context, shape) {}
  Linear::Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const { return whole_.needs_input(pass); }

  void forward(const Pass& pass, ConstTensor x, const Linear::Saved& s, Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, const Linear::Saved& s, ConstTensor dy,
                Tensor dx) const;

 private:
  ColumnLinear whole_;
};

// A linear layer whose input features are sharded. It maps this rank's input features to the
// residual stream, summing over the tensor ranks.
class RowLinear : public Linear {
 public:
  RowLinear(const LayerContext& context, const LinearShape& shape) : Linear(context, shape) {}

  void forward(const Pass& pass, const ConstScaled& x, const Saved& s, Tensor y,
               const Residual& residual = {}) const;
  // x is not read until `next` has run, which may write it.
  void backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy, Tensor dx,
                std::optional<Op> next = {}) const;

  // Likewise for x.
  std::optional<op::Quantize> fuse_cast(const Pass& pass, const Saved& s,
                                        const op::Activation& makes_x) const;
};

}  // namespace megalith
