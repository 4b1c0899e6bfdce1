#include "model/mixers/latent_attention.h"

#include "model/layers/stream.h"

namespace megalith {
namespace {

// transformers uses this epsilon whatever the config says.
constexpr NormSpec kLatentNorm{NormKind::kRms, 1e-6};

Tensor take_stream_rows(const Pass& pass, Arena& arena, int64_t width) {
  return arena.take(pass.type, pass.residual_shape(width));
}

}  // namespace

LatentAttention::LatentAttention(const LayerContext& context, int64_t layer, int64_t dropout_site,
                                 const LatentLinears& shapes)
    : spec_(context.model.blocks[layer].attention.latent.value()),
      dot_product_(context, layer, dropout_site),
      query_(context, shapes.query),
      kv_down_(context, shapes.kv_down),
      kv_norm_(context, "attention.kv_norm", kLatentNorm, spec_.kv_rank, context.of_stream()),
      kv_up_(context, shapes.kv_up),
      out_(context, shapes.out) {
  if (!shapes.query_down) return;
  query_down_.emplace(context, *shapes.query_down);
  query_norm_.emplace(context, "attention.query_norm", kLatentNorm, spec_.query_rank,
                      context.of_stream());
}

LatentAttention::Saved LatentAttention::reserve(const Pass& pass) const {
  return {dot_product_.reserve(pass),
          query_down_ ? take_stream_rows(pass, pass.slot, spec_.query_rank) : Tensor(),
          take_stream_rows(pass, pass.slot, spec_.kv_rank + spec_.head.rotary),
          query_down_ ? query_down_->reserve(pass) : Linear::Saved(),
          query_.reserve(pass),
          kv_down_.reserve(pass),
          kv_up_.reserve(pass),
          out_.reserve(pass)};
}

op::JoinLatentHeads LatentAttention::take_parts(const Pass& pass, Tensor qkv) const {
  const LatentHead& head = spec_.head;
  const int64_t heads = dot_product_.heads().query;
  return {head,
          float(spec_.query_factor),
          pass.temporary(heads * head.size()),
          pass.temporary(heads * (head.plain + head.value)),
          pass.temporary(head.rotary),
          qkv};
}

ConstTensor LatentAttention::query_input(const Pass& pass, ConstTensor x, const Saved& s) const {
  if (!query_norm_) return x;
  const Tensor normed = pass.scratch.take_like(s.query_latent);
  query_norm_->forward(pass, s.query_latent, normed);
  return normed;
}

ConstTensor LatentAttention::kv_input(const Pass& pass, const Saved& s) const {
  const Tensor normed = take_stream_rows(pass, pass.scratch, spec_.kv_rank);
  kv_norm_.forward(pass, latent_in(s.kv_latent), normed);
  return normed;
}

ConstTensor LatentAttention::out_input(const Pass& pass, const Saved& s) const {
  const Tensor values = pass.temporary(dot_product_.heads().query * spec_.head.value);
  pass.run(op::Scale{values_in(s.heads.out), values_in(values)});
  return values;
}

void LatentAttention::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const Saved s = reserve(pass);
  {
    const Arena::Scope of_parts(pass.scratch);
    const op::JoinLatentHeads parts = take_parts(pass, s.heads.qkv);
    if (query_down_) query_down_->forward(pass, x, s.query_down, s.query_latent);
    query_.forward(pass, query_input(pass, x, s), s.query, parts.queries);
    kv_down_.forward(pass, x, s.kv_down, s.kv_latent);
    kv_up_.forward(pass, kv_input(pass, s), s.kv_up, parts.keys_values);
    pass.run(op::Scale{key_in(s.kv_latent), parts.rotary_key.part(pass.local_tokens)});
    if (pass.local_tokens.count > 1)
      pass.tensor.run(collective::AllGather{parts.rotary_key}, pass.queue);
    pass.run(parts);
  }
  dot_product_.forward(pass, s.heads);
  out_.forward(pass, out_input(pass, s), s.out, y);
}

void LatentAttention::backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Saved s = reserve(pass);
  op::JoinLatentHeads d_parts = take_parts(pass, {});
  {
    const Arena::Scope of_heads(pass.scratch);
    const ConstTensor values = out_input(pass, s);
    const Tensor d_values = pass.scratch.take_like(values),
                 d_out = pass.scratch.take_like(s.heads.out);
    out_.backward(pass, values, s.out, dy, d_values);
    pass.run(op::Fill{d_out});
    pass.run(op::Scale{values_in(d_values), values_in(d_out)});
    d_parts.qkv = pass.scratch.take_like(s.heads.qkv);
    d_parts.backward = true;
    dot_product_.backward(pass, s.heads, d_out, d_parts.qkv);
    pass.run(d_parts);
  }

  const Tensor d_kv_latent = pass.scratch.take_like(s.kv_latent);
  const Tensor d_normed = take_stream_rows(pass, pass.scratch, spec_.kv_rank);
  const Tensor d_key = take_stream_rows(pass, pass.scratch, spec_.head.rotary);
  kv_up_.backward(pass, kv_input(pass, s), s.kv_up, d_parts.keys_values, d_normed);
  kv_norm_.backward(pass, latent_in(s.kv_latent), d_normed, latent_in(d_kv_latent));
  reduce_rows(pass, d_key, [&](Partition tokens, Tensor rows) {
    pass.run(op::Copy{d_parts.rotary_key.part(tokens), rows});
  });
  pass.run(op::Scale{d_key, key_in(d_kv_latent)});
  kv_down_.backward(pass, x, s.kv_down, d_kv_latent, dx);

  const Tensor through_queries = pass.scratch.take_like(dx);
  const Tensor d_input = query_down_ ? pass.scratch.take_like(s.query_latent) : through_queries;
  query_.backward(pass, query_input(pass, x, s), s.query, d_parts.queries, d_input);
  if (query_down_) {
    query_norm_.value().backward(pass, s.query_latent, d_input, d_input);
    query_down_->backward(pass, x, s.query_down, d_input, through_queries);
  }
  pass.run(op::DropoutAdd{.branch = through_queries, .residual = dx, .out = dx});
}

}  // namespace megalith
