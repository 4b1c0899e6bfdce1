// The second half of a block: an MLP, or routed experts, or both, in which case the MLP is the
// shared expert.
#pragma once

#include "model/experts/experts.h"
#include "model/layers/mlp.h"
#include "model/layers/norm.h"

namespace megalith {

class FeedForward {
 public:
  struct Saved {
    Mlp::Saved mlp;
    Experts::Saved experts;
    Router::Saved gate;
    Tensor shared;  // The shared expert's output, before its gate.
    Tensor stats;   // Of the stream, for the experts' own norms.
    PostNorm::Saved after_experts, after_shared;
  };
  // The residual stream, before and after the block's norm.
  struct Input {
    ConstTensor stream, normed;
  };

  FeedForward(const LayerContext& context, int64_t layer);
  Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const {  // Whether backward() reads `normed`.
    return (mlp_ && mlp_->needs_input(pass)) || (experts_ && experts_->needs_input(pass));
  }

  // y = residual + dropout(the layer's output)
  void forward(const Pass& pass, const Input& x, const Saved& s, const Residual& residual,
               Tensor y) const;
  // Returns `d_stream`, plus any gradient that does not go through the block's norm. A sum lies in
  // the scratch arena.
  ConstTensor backward(const Pass& pass, const Input& x, const Saved& s, ConstTensor dy,
                       Tensor d_normed, ConstTensor d_stream) const;

 private:
  // See ExpertsSpec::has_own_norms.
  struct OwnNorms {
    Norm router, experts;
    PostNorm after_experts, after_shared;
  };
  float router_factor() const { return 1 / std::sqrt(float(hidden_size_)); }
  Experts::Inputs experts_inputs(const Pass& pass, const Input& x, const Saved& s) const;
  void shared_backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy,
                       Tensor dx) const;

  int64_t hidden_size_;
  std::optional<Mlp> mlp_;
  std::optional<Experts> experts_;
  std::optional<Router> gate_;  // Of the shared expert: a router that has one expert to choose.
  std::optional<OwnNorms> norms_;
};

}  // namespace megalith
