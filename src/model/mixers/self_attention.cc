#include "model/mixers/self_attention.h"

namespace megalith {

SelfAttention::SelfAttention(const LayerContext& context, int64_t layer, int64_t dropout_site)
    : spec_(context.model.blocks[layer].attention),
      dot_product_(context, layer, dropout_site),
      heads_(dot_product_.heads()),
      qkv_(context, attention_linears(context.model.hidden_size, spec_).in),
      out_(context, attention_linears(context.model.hidden_size, spec_).out) {
  const auto shared = SharedColumns(context.model, context.tensor_ranks()).keys_and_values;
  if (const auto found = shared.find(spec_.kv_source.value_or(layer)); found != shared.end())
    shared_column_ = found->second;

  const NormSpec& norm = context.model.blocks[layer].norm;
  const auto norm_on = [&](const std::string& name, int64_t heads) {
    return spec_.norms_span_heads
               ? HeadNorm(context, name, norm, Section{heads * heads_.size, heads})
               : HeadNorm(context, name, norm, heads_.size);
  };
  if (spec_.qk_norm) query_norm_ = norm_on("attention.query_norm", spec_.heads.query);
  if (spec_.qk_norm && !spec_.kv_source) key_norm_ = norm_on("attention.key_norm", spec_.heads.kv);
  if (spec_.value_norm) value_norm_.emplace(norm.epsilon, 1);
}

int64_t SelfAttention::projected_width() const {
  return (spec_.gated ? 2 : 1) * heads_.query_width() + (spec_.kv_source          ? 0
                                                         : spec_.values_from_keys ? 1
                                                                                  : 2) *
                                                            heads_.kv_width();
}

SelfAttention::Saved SelfAttention::reserve(const Pass& pass) const {
  const DotProductAttention::Saved inner = dot_product_.reserve(pass);
  return {inner, rearranges() ? pass.keep(projected_width()) : inner.qkv, qkv_.reserve(pass),
          out_.reserve(pass)};
}

std::vector<SelfAttention::Part> SelfAttention::parts(const Saved& s) const {
  const auto [query, kv, size] = heads_;
  const int64_t step = spec_.gated ? 2 * size : size;
  const auto as_normed = [&](HeadColumns heads) {
    return spec_.norms_span_heads ? heads.as_one_head() : heads;
  };
  std::vector<Part> parts{{as_normed({s.projected, 0, query, size, step}),
                           as_normed({s.qkv, 0, query, size}), query_norm_}};
  if (spec_.kv_source) return parts;
  const HeadColumns keys{s.projected, query * step, kv, size};
  parts.push_back({as_normed(keys), as_normed({s.qkv, query * size, kv, size}), key_norm_});
  parts.push_back(
      {spec_.values_from_keys ? keys : HeadColumns{s.projected, keys.first + kv * size, kv, size},
       {s.qkv, (query + kv) * size, kv, size},
       value_norm_,
       spec_.values_from_keys});
  return parts;
}

// Layers share keys before their rotation, so that one operation can rotate a whole row.
void SelfAttention::make_qkv(const Pass& pass, const Saved& s) const {
  if (rearranges()) {
    for (const Part& part : parts(s))
      part.norm ? part.norm->forward(pass, part.from, part.to)
                : pass.run(op::Scale{part.from, part.to});
  }
  if (!shared_column_) return;
  const HeadColumns own = keys_and_values_in(s.qkv, heads_.query_width()),
                    shared = keys_and_values_in(pass.batch.shared, *shared_column_);
  pass.run(spec_.kv_source ? op::Scale{shared, own} : op::Scale{own, shared});
}

void SelfAttention::make_qkv_backward(const Pass& pass, const Saved& s, Tensor d_qkv,
                                      Tensor d_projected) const {
  if (shared_column_) {
    HeadColumns from = keys_and_values_in(pass.batch.d_shared, *shared_column_),
                to = keys_and_values_in(d_qkv, heads_.query_width());
    if (spec_.kv_source) std::swap(from, to);
    pass.run(op::Scale{.x = from, .out = to, .accumulate = true});
  }
  for (const Part& part : parts(s)) {
    const HeadColumns dy = part.to.of(d_qkv), dx = part.from.of(d_projected);
    if (part.norm) {
      part.norm->backward(pass, part.from, dy, dx, part.is_second_use);
    } else if (!projects_in_place()) {
      pass.run(op::Scale{.x = dy, .out = dx, .accumulate = part.is_second_use});
    }
  }
}

// The input of the output projection. With gates it lies in the scratch arena.
ConstTensor SelfAttention::gated(const Pass& pass, const Saved& s) const {
  if (!spec_.gated) return s.out;
  const Tensor out = pass.scratch.take_like(s.out);
  pass.run(op::Gate{GateKind::kSigmoid, gates_in(s.projected), heads_in(s.out), heads_in(out)});
  return out;
}

void SelfAttention::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const Saved s = reserve(pass);
  qkv_.forward(pass, x, s.qkv_linear, s.projected);
  dot_product_.dmc().observe(pass, s.projected);
  // It comes before any norm, since the stage ends by clearing those rows of the projection.
  if (pass.batch.dmc.fade) dot_product_.dmc().fade(pass, s.projected);
  make_qkv(pass, s);
  dot_product_.forward(pass, s);
  out_.forward(pass, gated(pass, s), s.out_linear, y);
}

void SelfAttention::backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Saved s = reserve(pass);
  const Tensor d_mixed = pass.scratch.take_like(s.out), d_qkv = pass.scratch.take_like(s.qkv);
  const Tensor d_projected = projects_in_place() ? d_qkv : pass.scratch.take_like(s.projected);
  out_.backward(pass, gated(pass, s), s.out_linear, dy, d_mixed);
  if (spec_.gated) {
    pass.run(op::GateBackward{GateKind::kSigmoid, gates_in(s.projected), heads_in(s.out),
                              heads_in(d_mixed), gates_in(d_projected), heads_in(d_mixed)});
  }
  dot_product_.backward(pass, s, d_mixed, d_qkv);
  make_qkv_backward(pass, s, d_qkv, d_projected);
  if (pass.batch.dmc.fade) dot_product_.dmc().fade(pass, d_projected);
  qkv_.backward(pass, x, s.qkv_linear, d_projected, dx);
}

}  // namespace megalith
