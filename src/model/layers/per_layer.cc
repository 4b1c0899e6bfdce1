#include "model/layers/per_layer.h"

namespace megalith {
namespace {

constexpr float kHalfRoot = M_SQRT1_2;

}  // namespace

PerLayerEmbedding::PerLayerEmbedding(const LayerContext& context)
    : spec_(context.model),
      size_(spec_.per_layer_size / context.tensor_ranks()),
      projection_scale_(float(1 / std::sqrt(spec_.hidden_size))),
      tokens_(context, "per_layer.tokens", spec_.layers() * spec_.per_layer_size, {}),
      projection_(context, per_layer_projection(spec_)),
      norm_(context, "per_layer.input_norm", spec_.final_norm, Section{spec_.per_layer_size}) {}

HeadColumns PerLayerEmbedding::project(const Pass& pass, ConstTensor x,
                                       const Linear::Saved& s) const {
  const Tensor projected = pass.temporary(spec_.layers() * size_);
  projection_.forward(pass, x, s, projected);
  pass.run(op::Scale{projected, projected, projection_scale_});
  return inputs_in(projected);
}

void PerLayerEmbedding::forward(const Pass& pass, ConstTensor x) const {
  const Arena::Scope scope(pass.scratch);
  const HeadColumns inputs = inputs_in(pass.batch.shared);
  norm_.forward(pass, project(pass, x, projection_.reserve(pass)), inputs);
  const Tensor looked_up = pass.temporary(spec_.layers() * spec_.per_layer_size);
  tokens_.look_up(pass, pass.batch.tokens, looked_up);
  pass.tensor.run(collective::AllReduce{looked_up}, pass.queue);
  pass.run(op::Scale{own_columns(pass, looked_up), inputs, token_scale(pass), /*accumulate=*/true});
  pass.run(op::Scale{inputs, inputs, kHalfRoot});
}

void PerLayerEmbedding::backward(const Pass& pass, ConstTensor x, Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor d_projected = pass.temporary(spec_.layers() * size_);
  const HeadColumns d_sum = inputs_in(d_projected);
  pass.run(op::Scale{inputs_in(pass.batch.d_shared), d_sum, kHalfRoot});
  if (tokens_.is_trained(pass)) {
    const Arena::Scope of_lookup(pass.scratch);
    const Tensor d_looked_up = pass.temporary(spec_.layers() * spec_.per_layer_size);
    pass.run(op::Fill{d_looked_up});
    pass.run(op::Scale{d_sum, own_columns(pass, d_looked_up), token_scale(pass)});
    pass.tensor.run(collective::AllReduce{d_looked_up}, pass.queue);
    tokens_.look_up_backward(pass, pass.batch.tokens, d_looked_up);
  }
  const Linear::Saved s = projection_.reserve(pass);
  norm_.backward(pass, project(pass, x, s), d_sum, d_sum);
  pass.run(op::Scale{d_projected, d_projected, projection_scale_});
  projection_.backward(pass, x, s, d_projected, dx);
}

PerLayerBranch::PerLayerBranch(const LayerContext& context, int64_t layer)
    : layer_(layer),
      hidden_size_(context.model.hidden_size),
      size_(context.model.per_layer_size / context.tensor_ranks()),
      gate_(context, per_layer_linears(context.model).in),
      out_(context, per_layer_linears(context.model).out),
      norm_(context, "per_layer.norm", context.model.blocks[layer].norm) {}

PerLayerBranch::Saved PerLayerBranch::reserve(const Pass& pass) const {
  const Tensor x = pass.slot.take(pass.type, pass.residual_shape(hidden_size_));
  return {x,
          pass.keep(size_),
          pass.slot.take_like(x),
          Norm::reserve_stats(pass),
          gate_.reserve(pass),
          out_.reserve(pass)};
}

Tensor PerLayerBranch::gated(const Pass& pass, const Saved& s) const {
  const Tensor out = pass.temporary(size_);
  pass.run(op::Gate{GateKind::kGeluTanh, s.logits, input_in(pass.batch.shared), out});
  return out;
}

void PerLayerBranch::forward(const Pass& pass, const Saved& s, Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  gate_.forward(pass, s.x, s.gate, s.logits);
  out_.forward(pass, gated(pass, s), s.out, s.branch);
  norm_.forward(pass, s.branch, s.stats, y);
  pass.run(op::DropoutAdd{.branch = y, .residual = s.x, .out = y});
}

ConstTensor PerLayerBranch::backward(const Pass& pass, const Saved& s, ConstTensor dy) const {
  const Tensor dx = pass.scratch.take_like(dy);
  const Arena::Scope scope(pass.scratch);
  const Tensor d_branch = pass.scratch.take_like(dy), d_gated = pass.temporary(size_);
  norm_.backward(pass, s.branch, s.stats, dy, {}, d_branch);
  out_.backward(pass, gated(pass, s), s.out, d_branch, d_gated);
  pass.run(op::GateBackward{GateKind::kGeluTanh, s.logits, input_in(pass.batch.shared), d_gated,
                            d_gated, input_in(pass.batch.d_shared)});
  gate_.backward(pass, s.x, s.gate, d_gated, dx);
  pass.run(op::DropoutAdd{.branch = dx, .residual = dy, .out = dx});
  return dx;
}

}  // namespace megalith
