#include "model/units.h"

#include "model/layers/stream.h"

namespace megalith {
namespace {

// Each dropout in the model has its own random site.
constexpr int64_t kEmbeddingSite = 0;
constexpr int64_t block_site(int64_t layer, int index) { return 1 + 3 * layer + index; }

// Vocabulary-parallel cross-entropy: the ranks exchange two numbers for each token in place of
// their logits.
ConstTensor summarise(const Pass& pass, ConstTensor logits, ConstTensor labels, Span ids,
                      Tensor buffer) {
  if (pass.tensor.size() == 1) return {};
  const Tensor all = buffer.slice(0, pass.tensor.size() * logits.rows());
  pass.run(op::LogitSummary{logits, ids.size(), labels, ids.first, all.part(pass.tensor.place())});
  pass.tensor.run(collective::AllGather{all}, pass.queue);
  return all;
}

std::string in_block(int64_t layer, std::string_view name) {
  return fmt::format("blocks.{}.{}", layer, name);
}

}  // namespace

InputEmbedding::InputEmbedding(ParamTable& table, const ModelSpec& spec, Init init)
    : tokens_(table, "tokens", spec, init.input, spec.lora.tokens.embedding) {
  if (!spec.learned_positions) return;
  positions_ = table.add({.name = "positions.weight",
                          .shape = {spec.max_positions, spec.hidden_size},
                          .init_std = init.input});
}

void InputEmbedding::forward(const Pass& pass, ConstTensor, Tensor y) const {
  const Batch& batch = pass.batch;
  reduce_rows(pass, y, [&](Partition tokens, Tensor rows) {
    tokens_.look_up(pass, batch.tokens.part(tokens), rows);
    if (!positions_ || pass.tensor.rank() > 0) return;
    pass.run(op::Embedding{pass.params.weight(positions_), batch.positions.part(tokens), rows,
                           /*accumulate=*/true});
  });
  if (const Dropout dropout = pass.stream_dropout(batch.dropout.embedding, kEmbeddingSite)) {
    pass.run(op::DropoutAdd{.branch = y, .dropout = dropout, .out = y});
  }
}

void InputEmbedding::backward(const Pass& pass, ConstTensor, ConstTensor dy, Tensor) const {
  if (!tokens_.is_trained(pass)) return;
  const Batch& batch = pass.batch;
  const Dropout dropout = pass.stream_dropout(batch.dropout.embedding, kEmbeddingSite);
  const ConstTensor d_sum = AllGatheredRows(pass, pass.dropped(dropout, dy)).get();
  if (const Tensor d_positions = pass.params.gradient(positions_))
    pass.run(op::ScatterAdd{d_sum, batch.positions, d_positions});
  tokens_.look_up_backward(pass, batch.tokens, d_sum);
}

Block::Block(ParamTable& table, const ModelSpec& spec, Init init, int64_t layer)
    : spec_(spec),
      layer_(layer),
      norm1_(table, in_block(layer, "norm1"), spec.blocks[layer].norm, spec.hidden_size),
      attention_(table, in_block(layer, "attention"), spec, init, layer),
      norm2_(table, in_block(layer, "norm2"), spec.blocks[layer].norm, spec.hidden_size),
      mlp_(table, in_block(layer, "mlp"), spec, init, layer) {}

Block::Saved Block::reserve(const Pass& pass) const {
  const DropoutProbabilities& probabilities = pass.batch.dropout;
  return {.stats1 = norm1_.reserve_stats(pass),
          .attention = attention_.reserve(pass),
          .middle = pass.slot.take(pass.type, pass.residual_shape(spec_.hidden_size)),
          .stats2 = norm2_.reserve_stats(pass),
          .mlp = mlp_.reserve(pass),
          .on_probabilities = pass.dropout(probabilities.attention, block_site(layer_, 0)),
          .after_attention = pass.stream_dropout(probabilities.hidden, block_site(layer_, 1)),
          .after_mlp = pass.stream_dropout(probabilities.hidden, block_site(layer_, 2))};
}

void Block::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  const Saved s = reserve(pass);
  const Tensor normed = pass.scratch.take_like(x), branch = pass.scratch.take_like(x);

  norm1_.forward(pass, x, s.stats1, normed);
  attention_.forward(pass, normed, s.on_probabilities, s.attention, branch);
  const op::DropoutAdd add_attention{branch, s.after_attention, x, s.middle};
  if (spec_.blocks[layer_].parallel_residual) {
    pass.run(add_attention);
    norm2_.forward(pass, x, s.stats2, normed);
  } else {
    norm2_.forward(pass, add_attention, s.stats2, normed);
  }
  mlp_.forward(pass, normed, s.mlp, {s.middle, s.after_mlp}, y);
}

void Block::backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const {
  const Saved s = reserve(pass);
  const Tensor normed = pass.scratch.take_like(x);
  const Tensor d_normed = pass.scratch.take_like(x), d_stream = pass.scratch.take_like(x);
  const ConstTensor before_mlp = spec_.blocks[layer_].parallel_residual ? x : ConstTensor(s.middle);
  const ConstTensor d_middle = spec_.blocks[layer_].parallel_residual ? dy : ConstTensor(d_stream);

  if (mlp_.needs_input(pass)) norm2_.forward(pass, before_mlp, s.stats2, normed);
  mlp_.backward(pass, normed, s.mlp, pass.dropped(s.after_mlp, dy), d_normed);
  norm2_.backward(pass, before_mlp, s.stats2, d_normed, dy, d_stream);

  if (attention_.needs_input(pass)) norm1_.forward(pass, x, s.stats1, normed);
  attention_.backward(pass, normed, s.on_probabilities, s.attention,
                      pass.dropped(s.after_attention, d_middle), d_normed);
  norm1_.backward(pass, x, s.stats1, d_normed, d_stream, dx);
}

LmHead::LmHead(ParamTable& table, const ModelSpec& spec, Init init, const TokenMatrix& embedding)
    : norm_(table, "final_norm", spec.final_norm, spec.hidden_size),
      vocabulary_(spec.tied_head
                      ? embedding.tied_copy(table)
                      : TokenMatrix(table, "head", spec, init.input, spec.lora.tokens.head)) {}

void LmHead::logits(const Pass& pass, ConstTensor x, Tensor out) const {
  const Tensor normed = pass.scratch.take_like(x);
  norm_.forward(pass, x, norm_.reserve_stats(pass), normed);
  vocabulary_.project(pass, normed, out);
}

void LmHead::forward(const Pass& pass, ConstTensor x, Tensor) const {
  const Tensor normed = pass.scratch.take_like(x);
  norm_.forward(pass, x, norm_.reserve_stats(pass), normed);
  score(pass, AllGatheredRows(pass, normed).get(), {});
}

void LmHead::backward(const Pass& pass, ConstTensor x, ConstTensor, Tensor dx) const {
  const Tensor normed = pass.scratch.take_like(x), stats = norm_.reserve_stats(pass);
  const Tensor d_normed = pass.scratch.take_like(x);
  norm_.forward(pass, x, stats, normed);
  const ConstTensor all = AllGatheredRows(pass, normed).get();
  Pass at_once = pass;  // The ranks must score the same tokens together.
  at_once.overlap = false;
  reduce_rows(at_once, d_normed, [&](Partition, Tensor rows) { score(pass, all, rows); });
  norm_.backward(pass, x, stats, d_normed, {}, dx);
}

// Computes the counted tokens' losses and, if `d_normed` is given, this rank's partial gradient.
// The memory taken does not depend on how many tokens count, so the plan holds for any data.
void LmHead::score(const Pass& pass, ConstTensor normed, Tensor d_normed) const {
  const Batch& batch = pass.batch;
  const Span ids = vocabulary_.ids();
  // Each chunk reads the whole weight and its gradient again, so chunks must not be small.
  const int64_t most =
      std::min(batch.size(), std::clamp<int64_t>(round_up(batch.size() / 4, 64), 512, 8192));
  const Tensor all_logits = pass.scratch.take(pass.type, {most, columns()});
  const Tensor all_summaries = pass.scratch.take(DType::kF32, {pass.tensor.size() * most, 2});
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
    vocabulary_.project(pass, x.slice(first, count), logits);
    pass.run(op::CrossEntropy{.logits = logits,
                              .vocab = ids.size(),
                              .labels = labels,
                              .weights = batch.weights.slice(first, count),
                              .losses = batch.losses.slice(first, count),
                              .loss_scale = d_normed ? batch.loss_scale : ConstTensor(),
                              .first_id = ids.first,
                              .summaries = summarise(pass, logits, labels, ids, all_summaries)});
    if (!d_normed) continue;
    vocabulary_.project_backward(pass, x.slice(first, count), logits, dx.slice(first, count));
  }
  if (d_normed && batch.scored_tokens)
    pass.run(op::Embedding{gathered, batch.scored_rows, d_normed});
}

}  // namespace megalith
