// The three kinds of unit: the input embedding, the transformer block and the LM head.
#pragma once

#include <memory>

#include "model/experts/feed_forward.h"
#include "model/layers/per_layer.h"
#include "model/mixers/token_mixer.h"

namespace megalith {

// The token embedding, plus learned position embeddings or per-layer embeddings if the model has
// them.
class InputEmbedding final : public Unit {
 public:
  explicit InputEmbedding(const LayerContext& context);

  void forward(const Pass& pass, ConstTensor x, Tensor y) const override;
  // It reads weights only if the model has per-layer embeddings.
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const override;

  const TokenMatrix& tokens() const { return tokens_; }

 private:
  void embed(const Pass& pass, Tensor y) const;

  double scale_;
  TokenMatrix tokens_;
  Param positions_;
  std::optional<PerLayerEmbedding> per_layer_;
};

// A transformer block: a token mixer and an MLP, each between its norms and added to the residual
// stream. With `parallel_residual`, both read the block's input.
class Block final : public Unit {
 public:
  Block(const LayerContext& context, int64_t layer);

  void reserve_activations(const Pass& pass) const override;
  void forward(const Pass& pass, ConstTensor x, Tensor y) const override;
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const override;

 private:
  // The mixer's saved activations lie after these.
  struct Saved {
    Tensor stats1;
    PostNorm::Saved post1;
    Tensor middle;  // The residual stream between the mixer and the MLP.
    Tensor stats2;
    FeedForward::Saved mlp;
    PostNorm::Saved post2;
    PerLayerBranch::Saved per_layer;
    Dropout after_mixer, after_mlp;
  };
  Saved reserve(const Pass& pass) const;

  const LayerSpec& spec_;
  int64_t layer_, hidden_size_;
  std::optional<Norm> norm1_;
  std::unique_ptr<TokenMixer> mixer_;
  PostNorm post1_;
  std::optional<Norm> norm2_;
  FeedForward mlp_;
  PostNorm post2_;
  std::optional<PerLayerBranch> per_layer_;
  Param scalar_;
};

// The final norm, the logits and the loss. The logits are the largest tensor in a step, so only a
// chunk of them ever exists, and none are kept. Tokens that the loss does not count get no logits.
class LmHead final : public Unit {
 public:
  // `embedding` is the weight to tie to, if the spec says so.
  LmHead(const LayerContext& context, const TokenMatrix& embedding);

  // Writes the batch's losses.
  void forward(const Pass& pass, ConstTensor x, Tensor y) const override;
  // Also writes the losses, chunk by chunk, so training never calls forward().
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const override;

  // out: [tokens, columns()] fp32
  void logits(const Pass& pass, ConstTensor x, Tensor out) const;
  int64_t columns() const {
    return vocabulary_.columns();
  }  // This rank's vocabulary, then alignment.

 private:
  float scale(const Pass& pass) const { return scale_ / pass.batch.temperature; }
  float cap(const Pass& pass) const { return cap_ / pass.batch.temperature; }
  Tensor normalise(const Pass& pass, ConstTensor x, Tensor stats) const;
  void project(const Pass& pass, ConstTensor normed, Tensor logits) const;
  void score(const Pass& pass, ConstTensor normed, Tensor d_normed) const;
  void cross_entropy(const Pass& pass, ConstTensor normed, ConstTensor weights,
                     Tensor d_normed) const;

  float scale_, cap_;  // Of the logits.
  Norm norm_;
  TokenMatrix vocabulary_;
};

}  // namespace megalith
