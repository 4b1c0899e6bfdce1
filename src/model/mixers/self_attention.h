// Causal self-attention with its QKV and output projections. The tensor ranks divide its heads.
#pragma once

#include "model/mixers/dot_product.h"
#include "model/mixers/token_mixer.h"

namespace megalith {

class SelfAttention final : public TokenMixer {
 public:
  SelfAttention(const LayerContext& context, int64_t layer, int64_t dropout_site);

  void reserve_activations(const Pass& pass) const override { reserve(pass); }
  bool needs_input(const Pass& pass) const override { return qkv_.needs_input(pass); }

  void forward(const Pass& pass, ConstTensor x, Tensor y) const override;
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const override;

 private:
  struct Saved : DotProductAttention::Saved {
    Tensor projected;  // If it needs no norm and no other columns, it is `qkv`.
    Linear::Saved qkv_linear, out_linear;
  };
  // The queries, the keys or the values: their columns in `projected`, and in `qkv`.
  struct Part {
    HeadColumns from, to;
    const std::optional<HeadNorm>& norm;
    bool is_second_use = false;  // Of the columns in `projected`.
  };

  Saved reserve(const Pass& pass) const;
  int64_t projected_width() const;
  bool projects_in_place() const { return projected_width() == heads_.qkv_width() && !spec_.gated; }
  bool rearranges() const { return !projects_in_place() || spec_.qk_norm || spec_.value_norm; }
  std::vector<Part> parts(const Saved& s) const;
  HeadColumns gates_in(Tensor projected) const {
    return {projected, heads_.size, heads_.query, heads_.size, 2 * heads_.size};
  }
  HeadColumns heads_in(Tensor mixed) const { return {mixed, 0, heads_.query, heads_.size}; }
  HeadColumns keys_and_values_in(Tensor matrix, int64_t first) const {
    return {matrix, first, 1, 2 * heads_.kv_width()};
  }

  void make_qkv(const Pass& pass, const Saved& s) const;
  void make_qkv_backward(const Pass& pass, const Saved& s, Tensor d_qkv, Tensor d_projected) const;
  ConstTensor gated(const Pass& pass, const Saved& s) const;

  const AttentionSpec& spec_;
  DotProductAttention dot_product_;
  const Heads& heads_;
  // Where its keys and values lie in Batch::shared, if it shares them with other layers.
  std::optional<int64_t> shared_column_;
  ColumnLinear qkv_;
  RowLinear out_;
  std::optional<HeadNorm> query_norm_, key_norm_, value_norm_;
};

}  // namespace megalith
