// The second half of a block: an MLP, or routed experts, or both, in which case the MLP is the
// shared expert.
#pragma once

#include "model/layers/experts.h"
#include "model/layers/mlp.h"

namespace megalith {

class FeedForward {
 public:
  struct Saved {
    Mlp::Saved mlp;
    Experts::Saved experts;
    op::Route gate;
    Tensor shared;  // The shared expert's output, before its gate.
  };

  FeedForward(const LayerContext& context, int64_t layer);
  Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const {
    return (mlp_ && mlp_->needs_input(pass)) || (experts_ && experts_->needs_input(pass));
  }

  // y = residual + dropout(the layer's output)
  void forward(const Pass& pass, ConstTensor x, const Saved& s, const Residual& residual,
               Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy, Tensor dx) const;

 private:
  int64_t hidden_size_;
  std::optional<Mlp> mlp_;
  std::optional<Experts> experts_;
  std::optional<Router> gate_;  // Of the shared expert: a router that has one expert to choose.
};

}  // namespace megalith
