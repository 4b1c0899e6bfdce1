#include "model/units.h"

#include "model/layers/stream.h"
#include "model/mixers/delta_net.h"
#include "model/mixers/latent_attention.h"
#include "model/mixers/self_attention.h"

namespace megalith {
namespace {

// Each dropout in the model has its own random site.
constexpr int64_t kEmbeddingSite = 0;
constexpr int64_t block_site(int64_t layer, int index) { return 1 + 3 * layer + index; }

// Vocabulary-parallel cross-entropy: the ranks exchange three numbers for each token in place of
// their logits.
ConstTensor summarise(const Pass& pass, ConstTensor logits, ConstTensor labels, Span ids,
                      Tensor buffer) {
  if (pass.tensor.size() == 1) return {};
  const Tensor all = buffer.slice(0, pass.tensor.size() * logits.rows());
  pass.run(op::LogitSummary{logits, ids.size(), labels, ids.first, all.part(pass.tensor.place())});
  pass.tensor.run(collective::AllGather{all}, pass.queue);
  return all;
}

std::optional<Norm> pre_norm(const LayerContext& context, const std::string& name,
                             const LayerSpec& layer) {
  return layer.pre_norms ? std::optional(Norm(context, name, layer.norm)) : std::nullopt;
}

// Returns x after a norm that may be absent. `out` is left as it is unless the result is `needed`.
ConstTensor through(const std::optional<Norm>& norm, const Pass& pass, ConstTensor x, Tensor stats,
                    Tensor out, bool needed = true) {
  if (!norm) return x;
  if (needed) norm->forward(pass, x, stats, out);
  return out;
}

// dx = d_residual + the gradient through a norm that may be absent.
void back_through(const std::optional<Norm>& norm, const Pass& pass, ConstTensor x,
                  ConstTensor stats, ConstTensor dy, ConstTensor d_residual, Tensor dx) {
  if (norm) return norm->backward(pass, x, stats, dy, d_residual, dx);
  pass.run(op::DropoutAdd{.branch = dy, .residual = d_residual, .out = dx});
}

std::unique_ptr<TokenMixer> make_mixer(const LayerContext& context, int64_t layer) {
  if (context.model.blocks[layer].delta_net) return std::make_unique<DeltaNet>(context, layer);
  if (context.model.blocks[layer].attention.latent)
    return std::make_unique<LatentAttention>(context, layer, block_site(layer, 0));
  return std::make_unique<SelfAttention>(context, layer, block_site(layer, 0));
}

}  // namespace

InputEmbedding::InputEmbedding(const LayerContext& context)
    : scale_(context.model.embedding_scale),
      tokens_(context, "tokens", context.model.hidden_size, context.model.lora.tokens.embedding) {
  const ModelSpec& spec = context.model;
  if (spec.per_layer_size > 0) per_layer_.emplace(context);
  if (!spec.learned_positions) return;
  positions_ = context.table.add({.name = "positions.weight",
                                  .shape = {spec.max_positions, spec.hidden_size},
                                  .init_std = context.input_std});
}

void InputEmbedding::embed(const Pass& pass, Tensor y) const {
  const Batch& batch = pass.batch;
  reduce_rows(pass, y, [&](Partition tokens, Tensor rows) {
    tokens_.look_up(pass, batch.tokens.part(tokens), rows);
    if (!positions_ || pass.tensor.rank() > 0) return;
    pass.run(op::Embedding{pass.params.weight(positions_), batch.positions.part(tokens), rows,
                           /*accumulate=*/true});
  });
  if (scale_ != 1) pass.run(op::Scale{y, y, pass.rounded(scale_)});
}

void InputEmbedding::forward(const Pass& pass, ConstTensor, Tensor y) const {
  embed(pass, y);
  if (per_layer_) per_layer_->forward(pass, y);
  if (const Dropout dropout = pass.stream_dropout(pass.batch.dropout.embedding, kEmbeddingSite)) {
    pass.run(op::DropoutAdd{.branch = y, .dropout = dropout, .out = y});
  }
}

void InputEmbedding::backward(const Pass& pass, ConstTensor, ConstTensor dy, Tensor) const {
  if (!tokens_.is_trained(pass) && !(per_layer_ && per_layer_->is_trained(pass))) return;
  const Batch& batch = pass.batch;
  dy = pass.dropped(pass.stream_dropout(batch.dropout.embedding, kEmbeddingSite), dy);
  if (per_layer_) {
    const Tensor y = pass.scratch.take_like(dy), both = pass.scratch.take_like(dy);
    embed(pass, y);
    per_layer_->backward(pass, y, both);
    pass.run(op::DropoutAdd{.branch = both, .residual = dy, .out = both});
    dy = both;
  }
  const ConstTensor d_sum = AllGatheredRows(pass, pass.scaled(pass.rounded(scale_), dy)).get();
  if (const Tensor d_positions = pass.params.gradient(positions_))
    pass.run(op::ScatterAdd{d_sum, batch.positions, d_positions});
  tokens_.look_up_backward(pass, batch.tokens, d_sum);
}

Block::Block(const LayerContext& context, int64_t layer)
    : spec_(context.model.blocks[layer]),
      layer_(layer),
      hidden_size_(context.model.hidden_size),
      norm1_(pre_norm(context, "norm1", spec_)),
      mixer_(make_mixer(context, layer)),
      post1_(context, "post_norm1", spec_),
      norm2_(pre_norm(context, "norm2", spec_)),
      mlp_(context, layer),
      post2_(context, "post_norm2", spec_) {
  if (context.model.per_layer_size > 0) per_layer_.emplace(context, layer);
  if (spec_.has_scalar)
    scalar_ = context.table.add(
        {.name = context.prefix + "scalar", .shape = 1, .constant = 1, .is_buffer = true});
}

Block::Saved Block::reserve(const Pass& pass) const {
  const double dropout = pass.batch.dropout.hidden;
  return {.stats1 = Norm::reserve_stats(pass),
          .post1 = post1_.reserve(pass, hidden_size_),
          .middle = pass.slot.take(pass.type, pass.residual_shape(hidden_size_)),
          .stats2 = Norm::reserve_stats(pass),
          .mlp = mlp_.reserve(pass),
          .post2 = post2_.reserve(pass, hidden_size_),
          .per_layer = per_layer_ ? per_layer_->reserve(pass) : PerLayerBranch::Saved(),
          .after_mixer = pass.stream_dropout(dropout, block_site(layer_, 1)),
          .after_mlp = pass.stream_dropout(dropout, block_site(layer_, 2))};
}

void Block::reserve_activations(const Pass& pass) const {
  reserve(pass);
  mixer_->reserve_activations(pass);
}

void Block::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  const Saved s = reserve(pass);
  const Tensor normed = pass.scratch.take_like(x), branch = pass.scratch.take_like(x);

  mixer_->forward(pass, through(norm1_, pass, x, s.stats1, normed),
                  PostNorm::input(s.post1, branch));
  post1_.forward(pass, s.post1, branch);
  const op::DropoutAdd add_mixer{branch, s.after_mixer, x, s.middle};
  FeedForward::Input mlp_input{spec_.parallel_residual ? x : s.middle, normed};
  if (norm2_ && !spec_.parallel_residual) {
    norm2_->forward(pass, add_mixer, s.stats2, normed);
  } else {
    pass.run(add_mixer);
    mlp_input.normed = through(norm2_, pass, mlp_input.stream, s.stats2, normed);
  }

  const Tensor sum = per_layer_ ? s.per_layer.x : y;
  if (post2_) {
    mlp_.forward(pass, mlp_input, s.mlp, {}, PostNorm::input(s.post2, branch));
    post2_.forward(pass, s.post2, branch);
    pass.run(op::DropoutAdd{branch, s.after_mlp, s.middle, sum});
  } else {
    mlp_.forward(pass, mlp_input, s.mlp, {s.middle, s.after_mlp}, sum);
  }
  if (per_layer_) per_layer_->forward(pass, s.per_layer, y);
  if (scalar_) pass.run(op::Scale{.x = y, .out = y, .stored_factor = pass.params.weight(scalar_)});
}

void Block::backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const {
  const Saved s = reserve(pass);
  if (scalar_) {
    const Tensor scaled = pass.scratch.take_like(dy);
    pass.run(op::Scale{.x = dy, .out = scaled, .stored_factor = pass.params.weight(scalar_)});
    dy = scaled;
  }
  if (per_layer_) dy = per_layer_->backward(pass, s.per_layer, dy);
  const Tensor normed = pass.scratch.take_like(x);
  const Tensor d_normed = pass.scratch.take_like(x), d_stream = pass.scratch.take_like(x);
  const ConstTensor before_mlp = spec_.parallel_residual ? x : ConstTensor(s.middle);
  const ConstTensor d_middle = spec_.parallel_residual ? dy : ConstTensor(d_stream);

  ConstTensor input = through(norm2_, pass, before_mlp, s.stats2, normed, mlp_.needs_input(pass));
  const ConstTensor d_branch = post2_.backward(pass, s.post2, pass.dropped(s.after_mlp, dy));
  const ConstTensor d_residual =
      mlp_.backward(pass, {before_mlp, input}, s.mlp, d_branch, d_normed, dy);
  back_through(norm2_, pass, before_mlp, s.stats2, d_normed, d_residual, d_stream);

  input = through(norm1_, pass, x, s.stats1, normed, mixer_->needs_input(pass));
  mixer_->backward(pass, input,
                   post1_.backward(pass, s.post1, pass.dropped(s.after_mixer, d_middle)), d_normed);
  back_through(norm1_, pass, x, s.stats1, d_normed, d_stream, dx);
}

LmHead::LmHead(const LayerContext& context, const TokenMatrix& embedding)
    : scale_(float(context.model.logit_scale)),
      cap_(float(context.model.logit_cap)),
      norm_(context, "final_norm", context.model.final_norm),
      vocabulary_(context.model.tied_head ? embedding.tied_copy(context.table)
                                          : TokenMatrix(context, "head", context.model.hidden_size,
                                                        context.model.lora.tokens.head)) {}

// The logits' scale and temperature are applied here, where there are far fewer numbers. The
// temperature then divides their cap too.
Tensor LmHead::normalise(const Pass& pass, ConstTensor x, Tensor stats) const {
  const Tensor normed = pass.scratch.take_like(x);
  norm_.forward(pass, x, stats, normed);
  if (scale(pass) != 1) pass.run(op::Scale{normed, normed, scale(pass)});
  return normed;
}

void LmHead::project(const Pass& pass, ConstTensor normed, Tensor logits) const {
  vocabulary_.project(pass, normed, logits);
  if (cap_ > 0) pass.run(op::SoftCap{logits, cap(pass)});
}

void LmHead::logits(const Pass& pass, ConstTensor x, Tensor out) const {
  project(pass, normalise(pass, x, Norm::reserve_stats(pass)), out);
}

void LmHead::forward(const Pass& pass, ConstTensor x, Tensor) const {
  score(pass, AllGatheredRows(pass, normalise(pass, x, Norm::reserve_stats(pass))).get(), {});
}

void LmHead::backward(const Pass& pass, ConstTensor x, ConstTensor, Tensor dx) const {
  const Tensor stats = Norm::reserve_stats(pass), d_normed = pass.scratch.take_like(x);
  const ConstTensor all = AllGatheredRows(pass, normalise(pass, x, stats)).get();
  Pass at_once = pass;  // The ranks must score the same tokens together.
  at_once.overlap = false;
  reduce_rows(at_once, d_normed, [&](Partition, Tensor rows) { score(pass, all, rows); });
  if (scale(pass) != 1) pass.run(op::Scale{d_normed, d_normed, scale(pass)});
  norm_.backward(pass, x, stats, d_normed, {}, dx);
}

// If the weights depend on the log-probabilities, the logits are made twice: first for those
// weights, and then for the gradient.
void LmHead::score(const Pass& pass, ConstTensor normed, Tensor d_normed) const {
  const Batch& batch = pass.batch;
  if (!batch.reweigh) return cross_entropy(pass, normed, batch.weights, d_normed);
  cross_entropy(pass, normed, batch.weights, {});
  const ConstTensor weights = batch.reweigh(pass);
  if (d_normed) cross_entropy(pass, normed, weights, d_normed);
}

// Computes the counted tokens' losses and, if `d_normed` is given, this rank's partial gradient.
// The memory taken does not depend on how many tokens count, so the plan holds for any data.
void LmHead::cross_entropy(const Pass& pass, ConstTensor normed, ConstTensor weights,
                           Tensor d_normed) const {
  const Arena::Scope scope(pass.scratch);
  const Batch& batch = pass.batch;
  const Span ids = vocabulary_.ids();
  // Each chunk reads the whole weight and its gradient again, so chunks must not be small.
  const int64_t most =
      std::min(batch.size(), std::clamp<int64_t>(round_up(batch.size() / 4, 64), 512, 8192));
  const Tensor all_logits = pass.scratch.take(pass.type, {most, columns()});
  const Tensor all_summaries =
      pass.scratch.take(DType::kF32, {pass.tensor.size() * most, op::kSummaryWidth});
  const int64_t scored = batch.labels.size(), chunk = std::min(most, even_piece(scored, most, 32));

  // A chunk's gradient overwrites its input rows.
  const Tensor gathered = pass.scratch.take_like(normed).slice(0, scored);
  if (batch.scored_tokens) pass.run(op::Embedding{normed, batch.scored_tokens, gathered});
  const ConstTensor x = batch.scored_tokens ? ConstTensor(gathered) : normed;
  const Tensor dx = batch.scored_tokens ? gathered : d_normed;

  for (int64_t first = 0; first < scored; first += chunk) {
    const int64_t count = std::min(chunk, scored - first);
    const Tensor logits = all_logits.slice(0, count);
    const ConstTensor labels = batch.labels.slice(first, count);
    project(pass, x.slice(first, count), logits);
    pass.run(op::CrossEntropy{.logits = logits,
                              .vocab = ids.size(),
                              .labels = labels,
                              .weights = weights.slice(first, count),
                              .losses = batch.losses.slice(first, count),
                              .loss_scale = d_normed ? batch.loss_scale : ConstTensor(),
                              .first_id = ids.first,
                              .summaries = summarise(pass, logits, labels, ids, all_summaries),
                              .soft_cap = cap(pass),
                              .correct = batch.correct.slice(first, count),
                              .z_loss = batch.z_loss});
    if (!d_normed) continue;
    vocabulary_.project_backward(pass, x.slice(first, count), logits, dx.slice(first, count));
  }
  if (d_normed && batch.scored_tokens)
    pass.run(op::Embedding{gathered, batch.scored_rows, d_normed});
}

}  // namespace megalith
