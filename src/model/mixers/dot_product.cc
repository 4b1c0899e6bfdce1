#include "model/mixers/dot_product.h"

#include "model/mixers/head_exchange.h"

namespace megalith {

DotProductAttention::DotProductAttention(const LayerContext& context, int64_t layer,
                                         int64_t dropout_site)
    : spec_(context.model.blocks[layer].attention),
      layer_{int(layer), int(context.model.layers())},
      dropout_site_(dropout_site),
      heads_(heads_on_one_rank(spec_.heads, context.tensor_ranks())),
      sections_{
          {{heads_.query_width()}, {heads_.kv_width(), heads_.kv}, {heads_.kv_width(), heads_.kv}}},
      dmc_(heads_, layer, dropout_site) {
  if (!spec_.has_sinks) return;
  sinks_ = context.table.add({.name = context.prefix + "attention.sinks",
                              .shape = spec_.heads.query,
                              .shard_dim = ShardDim::kRows,
                              .init_std = context.input_std});
}

DotProductAttention::Saved DotProductAttention::reserve(const Pass& pass) const {
  const int64_t length = pass.batch.sequence_length, tokens = pass.all_tokens();
  const Heads own = heads_on_one_rank(heads_, pass.context().count);
  const Tensor qkv = pass.slot.take(pass.type, {tokens, own.qkv_width()});
  const Tensor out = pass.slot.take(pass.type, {tokens, own.query_width()});
  const Tensor log_sums = pass.slot.take(DType::kF32, {tokens / length * own.query, length});
  if (const DmcMerge::Saved dmc = dmc_.reserve(pass); dmc.merged)
    return {qkv, out, dmc.merged, out, log_sums, dmc};
  if (pass.context().count == 1) return {qkv, out, qkv, out, log_sums};
  return {pass.temporary(heads_.qkv_width()), pass.keep(heads_.query_width()), qkv, out, log_sums};
}

void DotProductAttention::rotate(const Pass& pass, Tensor qkv, bool inverse) const {
  if (!spec_.rotary) return;
  if (inverse) dmc_.fade(pass, qkv);
  pass.run(op::Rotary{heads_, qkv, pass.batch.positions, pass.rotary.table, inverse,
                      pass.rotary.query_table});
  if (!inverse) dmc_.fade(pass, qkv);
}

op::AttentionSinks DotProductAttention::attention(const Pass& pass, const Saved& s) const {
  const Batch& batch = pass.batch;
  const Partition context = pass.context();
  const AttentionMask visible{batch.sequence_length, batch.first_key, spec_.window,
                              batch.host_first_key};
  Dropout dropout = pass.dropout(batch.dropout.attention, dropout_site_);
  dropout.first_token -= context.first(pass.all_tokens());
  dropout.first_head = pass.tensor.rank() * heads_.query + context.first(heads_.query);
  return {
      {heads_on_one_rank(heads_, context.count), visible, dropout, s.all_qkv, s.all_out, s.log_sums,
       float(spec_.soft_cap), spec_.latent ? spec_.latent->head.value : 0, s.dmc.key_bias},
      pass.params.weight(sinks_).part(context)};
}

void DotProductAttention::attend_to_cache(const Pass& pass, const Saved& s) const {
  const CacheView& cache = *pass.batch.cache;
  Tensor cache_positions;
  if (cache.dmc) {
    cache_positions = pass.scratch.take(DType::kI32, {pass.batch.size(), heads_.kv});
    pass.run(op::MergeRuns{heads_, *cache.dmc, cache.token_slots, s.qkv, cache_positions,
                           cache.counts.part(layer_), cache.rings.part(layer_)});
  }
  rotate(pass, s.qkv, /*inverse=*/false);
  pass.run(op::CachedAttention{heads_, spec_.window, cache.token_slots, cache_positions, s.qkv,
                               cache.layers[layer_.index].pages, s.out, float(spec_.soft_cap),
                               pass.params.weight(sinks_)});
}

void DotProductAttention::forward(const Pass& pass, const Saved& s) const {
  if (pass.batch.cache) return attend_to_cache(pass, s);
  const bool exchanges = pass.context().count > 1;
  if (s.dmc.merged) dmc_.forward(pass, s.qkv, s.dmc);
  rotate(pass, exchanges ? s.qkv : s.all_qkv, /*inverse=*/false);
  if (exchanges) exchange_to_heads(pass, sections_, s.qkv, s.all_qkv);
  const op::AttentionSinks with_sinks = attention(pass, s);
  pass.run(with_sinks.attention);
  if (sinks_) pass.run(with_sinks);
  if (exchanges) exchange_to_tokens(pass, std::span(sections_).first(1), s.all_out, s.out);
}

void DotProductAttention::attend_backward(const Pass& pass, const Saved& s, ConstTensor d_out,
                                          Tensor d_qkv, Tensor d_key_bias) const {
  const op::AttentionSinks with_sinks = attention(pass, s);
  pass.run(op::AttentionBackward{with_sinks.attention, d_out, d_qkv, d_key_bias});
  const Tensor gradient = pass.params.gradient(sinks_).part(pass.context());
  if (!gradient) return;
  const Tensor terms = pass.scratch.take(DType::kF32, {d_out.rows(), gradient.size()});
  pass.run(op::AttentionSinksBackward{with_sinks, d_out, terms});
  pass.run(op::ColumnSum{terms, gradient});
}

void DotProductAttention::backward(const Pass& pass, const Saved& s, ConstTensor d_out,
                                   Tensor d_qkv) const {
  const Arena::Scope scope(pass.scratch);
  if (s.dmc.merged) {
    const Tensor d_merged = pass.scratch.take_like(d_qkv),
                 d_key_bias = pass.scratch.take_like(s.dmc.key_bias);
    attend_backward(pass, s, d_out, d_merged, d_key_bias);
    rotate(pass, d_merged, /*inverse=*/true);
    return dmc_.backward(pass, s.qkv, s.dmc, d_merged, d_key_bias, d_qkv);
  }
  if (pass.context().count == 1) {
    attend_backward(pass, s, d_out, d_qkv);
  } else {
    const Tensor all_d_out = pass.scratch.take_like(s.all_out),
                 all_d_qkv = pass.scratch.take_like(s.all_qkv);
    exchange_to_heads(pass, std::span(sections_).first(1), d_out, all_d_out);
    attend_backward(pass, s, all_d_out, all_d_qkv);
    exchange_to_tokens(pass, sections_, all_d_qkv, d_qkv);
  }
  rotate(pass, d_qkv, /*inverse=*/true);
}

}  // namespace megalith
