#include "model/layers/norm.h"

namespace megalith {
namespace {

float offset_of(const NormSpec& spec) { return spec.unit_offset ? 1 : 0; }

}  // namespace

Norm::Norm(const LayerContext& context, const std::string& name, const NormSpec& spec)
    : spec_(spec) {
  const auto add = [&](const std::string& ending, float constant) {
    return context.table.add({.name = context.prefix + name + ending,
                              .shape = context.model.hidden_size,
                              .reduction = context.of_stream(),
                              .constant = constant});
  };
  gain_ = add(".weight", 1 - offset_of(spec));
  if (spec.kind == NormKind::kLayer) bias_ = add(".bias", 0);
}

Tensor Norm::reserve_stats(const Pass& pass) {
  return pass.slot.take(DType::kF32, pass.residual_shape(2));
}

op::Norm Norm::operation(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const {
  return {.kind = spec_.kind,
          .epsilon = float(spec_.epsilon),
          .x = x,
          .gain = pass.params.weight(gain_),
          .bias = pass.params.weight(bias_),
          .y = y,
          .stats = stats,
          .gain_offset = offset_of(spec_)};
}

void Norm::forward(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const {
  pass.run(operation(pass, x, stats, y));
}

void Norm::forward(const Pass& pass, const op::DropoutAdd& add, Tensor stats, Tensor y) const {
  op::Norm fused = operation(pass, add.residual, stats, y);
  fused.branch = add.branch;
  fused.dropout = add.dropout;
  fused.sum = add.out;
  pass.run(fused);
}

void Norm::backward(const Pass& pass, ConstTensor x, ConstTensor stats, ConstTensor dy,
                    ConstTensor d_residual, Tensor dx) const {
  pass.run(op::NormBackward{.kind = spec_.kind,
                            .x = x,
                            .gain = pass.params.weight(gain_),
                            .stats = stats,
                            .dy = dy,
                            .d_residual = d_residual,
                            .dx = dx,
                            .d_gain = pass.params.gradient(gain_),
                            .d_bias = pass.params.gradient(bias_),
                            .gain_offset = offset_of(spec_)});
}

HeadNorm::HeadNorm(const LayerContext& context, const std::string& name, const NormSpec& spec,
                   int64_t size, ReductionGroup reduction)
    : HeadNorm(spec.epsilon, offset_of(spec)) {
  gain_ = context.table.add({.name = context.prefix + name + ".weight",
                             .shape = size,
                             .reduction = reduction,
                             .constant = 1 - gain_offset_});
}

HeadNorm::HeadNorm(const LayerContext& context, const std::string& name, const NormSpec& spec,
                   Section head)
    : HeadNorm(spec.epsilon, offset_of(spec)) {
  gain_ = context.table.add({.name = context.prefix + name + ".weight",
                             .shape = head.rows,
                             .shard_dim = ShardDim::kRows,
                             .sections = {head},
                             .constant = 1 - gain_offset_});
  // Ranks that hold copies count as parts too, which leaves the mean of the squares as it is.
  parts_ = context.tensor_ranks();
}

op::HeadNorm HeadNorm::operation(const Pass& pass, ConstHeadColumns x, HeadColumns y) const {
  return {.epsilon = epsilon_,
          .x = x,
          .gain = {pass.params.weight(gain_), gain_offset_},
          .y = y,
          .parts = parts_};
}

void HeadNorm::forward(const Pass& pass, ConstHeadColumns x, HeadColumns y) const {
  const Arena::Scope scope(pass.scratch);
  op::HeadNorm norm = operation(pass, x, y);
  if (parts_ > 1) {
    const Tensor squares = pass.scratch.take(DType::kF32, x.total());
    pass.run(op::HeadDot{x, x, {.offset = 1}, squares});
    pass.tensor.run(collective::AllReduce{squares}, pass.queue);
    norm.squares = squares;
  }
  pass.run(norm);
}

void HeadNorm::backward(const Pass& pass, ConstHeadColumns x, HeadColumns dy, HeadColumns dx,
                        bool accumulate) const {
  const Arena::Scope scope(pass.scratch);
  op::HeadNormBackward norm{operation(pass, x, dy), dx, accumulate, pass.params.gradient(gain_)};
  if (parts_ > 1) {
    const Tensor sums = pass.scratch.take(DType::kF32, 2 * x.total());
    const Tensor squares = sums.part({0, 2}), dots = sums.part({1, 2});
    pass.run(op::HeadDot{x, x, {.offset = 1}, squares});
    pass.run(op::HeadDot{x, dy, norm.forward.gain, dots});
    pass.tensor.run(collective::AllReduce{sums}, pass.queue);
    norm.forward.squares = squares;
    norm.dots = dots;
  }
  pass.run(norm);
}

PostNorm::PostNorm(const LayerContext& context, const std::string& name, const LayerSpec& layer)
    : scale_(float(layer.branch_scale)) {
  if (layer.post_norms) norm_.emplace(context, name, layer.norm);
}

PostNorm::Saved PostNorm::reserve(const Pass& pass, int64_t width) const {
  if (!norm_) return {};
  return {pass.slot.take(pass.type, pass.residual_shape(width)), Norm::reserve_stats(pass)};
}

void PostNorm::forward(const Pass& pass, const Saved& s, Tensor y) const {
  if (norm_) norm_->forward(pass, s.x, s.stats, y);
  if (scale_ != 1) pass.run(op::Scale{y, y, scale_});
}

ConstTensor PostNorm::backward(const Pass& pass, const Saved& s, ConstTensor dy) const {
  dy = pass.scaled(scale_, dy);
  if (!norm_) return dy;
  const Tensor dx = pass.scratch.take_like(dy);
  norm_->backward(pass, s.x, s.stats, dy, {}, dx);
  return dx;
}

}  // namespace megalith
