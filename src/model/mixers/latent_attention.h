// Multi-head latent attention, as in DeepSeek-V3. The tensor ranks divide its heads, and each has
// the whole of the projections to low rank.
//
//   q = W_q_up · rmsnorm(W_q_down · x)      c, k_rotary = W_kv_down · x
//   k_plain, v = W_kv_up · rmsnorm(c)       k = (k_plain, k_rotary) for every head
#pragma once

#include "model/mixers/dot_product.h"
#include "model/mixers/token_mixer.h"

namespace megalith {

class LatentAttention final : public TokenMixer {
 public:
  LatentAttention(const LayerContext& context, int64_t layer, int64_t dropout_site)
      : LatentAttention(
            context, layer, dropout_site,
            latent_linears(context.model.hidden_size, context.model.blocks[layer].attention)) {}

  void reserve_activations(const Pass& pass) const override { reserve(pass); }
  bool needs_input(const Pass& pass) const override {
    return kv_down_.needs_input(pass) ||
           (query_down_ ? query_down_->needs_input(pass) : query_.needs_input(pass));
  }

  void forward(const Pass& pass, ConstTensor x, Tensor y) const override;
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const override;

 private:
  struct Saved {
    DotProductAttention::Saved heads;
    Tensor query_latent, kv_latent;  // Before their norms. The rotary key follows the second.
    Linear::Saved query_down, query, kv_down, kv_up, out;
  };

  LatentAttention(const LayerContext& context, int64_t layer, int64_t dropout_site,
                  const LatentLinears& shapes);
  Saved reserve(const Pass& pass) const;
  op::JoinLatentHeads take_parts(const Pass& pass, Tensor qkv) const;
  // These three return tensors in the scratch arena.
  ConstTensor query_input(const Pass& pass, ConstTensor x, const Saved& s) const;
  ConstTensor kv_input(const Pass& pass, const Saved& s) const;
  ConstTensor out_input(const Pass& pass, const Saved& s) const;

  HeadColumns latent_in(Tensor kv_latent) const { return {kv_latent, 0, 1, spec_.kv_rank}; }
  HeadColumns key_in(Tensor kv_latent) const {
    return {kv_latent, spec_.kv_rank, 1, spec_.head.rotary};
  }
  // The values are narrower than the heads that hold them.
  HeadColumns values_in(Tensor heads) const {
    return {heads, 0, dot_product_.heads().query, spec_.head.value,
            heads.columns() / dot_product_.heads().query};
  }

  const LatentSpec& spec_;
  DotProductAttention dot_product_;
  std::optional<ReplicatedLinear> query_down_;
  std::optional<HeadNorm> query_norm_;
  ColumnLinear query_;
  ReplicatedLinear kv_down_;
  HeadNorm kv_norm_;
  ColumnLinear kv_up_;
  RowLinear out_;
};

}  // namespace megalith
