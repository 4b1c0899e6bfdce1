// Gated DeltaNet, as in Qwen3.5. The tensor and context ranks divide its key heads.
//
//   q, k, v = silu(convolution(W·x)), with q and k of unit length
//   y = W_out · (rmsnorm(delta_rule(q / sqrt(key size), k, v, β, g)) · silu(z))
#pragma once

#include "model/mixers/token_mixer.h"

namespace megalith {

class DeltaNet final : public TokenMixer {
 public:
  DeltaNet(const LayerContext& context, int64_t layer);

  void reserve_activations(const Pass& pass) const override { reserve(pass); }
  bool needs_input(const Pass& pass) const override { return in_.needs_input(pass); }

  void forward(const Pass& pass, ConstTensor x, Tensor y) const override;
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const override;

 private:
  // These two have all the tokens. Everything between them is cheap to recompute.
  struct Saved {
    Tensor projected;  // The columns of q, k, v and z, and then the logits of β and of g.
    Tensor mixed;      // The rule's output.
    Linear::Saved in, out;
  };
  // The operations that made the rule's inputs, whose outputs lie in the scratch arena.
  struct Prepared {
    op::Convolution convolution;
    op::DeltaGates gates;
    op::DeltaInputs inputs;
  };

  Saved reserve(const Pass& pass) const;
  Tensor take_for_all_tokens(const Pass& pass, int64_t width) const {
    return pass.scratch.take(pass.type, {pass.all_tokens(), width});
  }
  // Calls visit(rows of the convolution's weight, the same rows in a copy of only this context
  // rank's) for the queries, the keys and the values.
  void for_each_own_filter(const Pass& pass, const std::function<void(Span, Span)>& visit) const;
  ConstTensor own_filters(const Pass& pass) const;
  ConstTensor for_own_tokens(const Pass& pass, ConstTensor values) const;
  Prepared prepare(const Pass& pass, const Saved& s) const;
  op::DeltaRule rule(const Pass& pass, const op::DeltaInputs& inputs, Tensor out,
                     bool backward) const;
  void convolution_backward(const Pass& pass, const op::Convolution& d_convolution,
                            Tensor d_projected) const;
  void gates_backward(const Pass& pass, const op::DeltaGates& d_gates, Tensor d_projected) const;

  HeadColumns queries_in(Tensor qkv) const { return {qkv, 0, own_.key_heads, own_.key_size}; }
  HeadColumns keys_in(Tensor qkv) const {
    return {qkv, own_.key_width(), own_.key_heads, own_.key_size};
  }
  HeadColumns value_heads(Tensor matrix, int64_t first = 0) const {
    return {matrix, first, own_.value_heads, own_.value_size};
  }
  HeadColumns values_in(Tensor qkv) const { return value_heads(qkv, 2 * own_.key_width()); }
  HeadColumns z_in(Tensor projected) const { return value_heads(projected, own_.qkv_width()); }

  int64_t layer_;
  DeltaNetSpec own_;               // The heads on this rank.
  std::vector<Section> sections_;  // The columns of this tensor rank's input projection.
  ColumnLinear in_;
  RowLinear out_;
  HeadNorm query_norm_, key_norm_, out_norm_;
  Param convolution_, log_rate_, step_bias_;
};

}  // namespace megalith
