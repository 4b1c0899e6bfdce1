// The feed-forward layer: a column-parallel projection, an activation, and a row-parallel one.
#pragma once

#include "model/layers/linear.h"

namespace megalith {

class Mlp {
 public:
  struct Saved {
    Tensor projected;  // The activation of this is recomputed, not saved.
    Linear::Saved up, down;
  };

  Mlp(const LayerContext& context, const MlpSpec& spec);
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

}  // namespace megalith
