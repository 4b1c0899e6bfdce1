#include "model/layers/experts.h"

#include "model/layers/stream.h"

namespace megalith {
namespace {

using Form = op::GroupedMatMul::Form;

// [tokens] fp32: each token's weight in the loss, which is 0 for padding.
ConstTensor token_weights(const Pass& pass) {
  const Batch& batch = pass.batch;
  const Tensor weights = pass.scratch.take(DType::kF32, {batch.size(), 1});
  if (!batch.scored_rows) return batch.weights;
  pass.run(op::Embedding{batch.weights.as(DType::kF32, {batch.weights.size(), 1}),
                         batch.scored_rows, weights});
  return weights.as(DType::kF32, batch.size());
}

}  // namespace

Router::Router(const LayerContext& context, const std::string& name, const ExpertsSpec& spec,
               bool is_partial)
    : spec_(spec),
      weight_(context.table.add({.name = context.prefix + name + ".weight",
                                 .shape = {spec.count, context.model.hidden_size},
                                 .reduction = summed_over_tensor_ranks(is_partial),
                                 .init_std = context.input_std})) {}

op::Route Router::reserve(const Pass& pass, int64_t tokens) const {
  return {spec_.scoring, pass.slot.take(DType::kF32, {tokens, spec_.count}),
          pass.slot.take(DType::kI32, {tokens, spec_.top_k}),
          pass.slot.take(DType::kF32, {tokens, spec_.top_k})};
}

void Router::forward(const Pass& pass, ConstTensor x, const op::Route& route) const {
  pass.run(
      op::MatMul{.a = x, .b = pass.params.weight(weight_), .c = route.logits, .transpose_b = true});
  pass.run(route);
}

ConstTensor Router::backward(const Pass& pass, ConstTensor x, op::RouteBackward through) const {
  Tensor d_logits = through.d_logits = pass.scratch.take_like(through.forward.logits);
  pass.run(through);
  if (pass.type != DType::kF32) {
    d_logits = pass.scratch.take(pass.type, d_logits.shape());
    pass.run(op::Cast{through.d_logits, d_logits});
  }
  if (const Tensor gradient = pass.params.gradient(weight_))
    pass.run(
        op::MatMul{.a = d_logits, .b = x, .c = gradient, .transpose_a = true, .accumulate = true});
  return d_logits;
}

void Router::input_gradient(const Pass& pass, ConstTensor d_logits, Tensor dx,
                            bool accumulate) const {
  pass.run(op::MatMul{
      .a = d_logits, .b = pass.params.weight(weight_), .c = dx, .accumulate = accumulate});
}

Experts::Experts(const LayerContext& context, int64_t layer)
    : spec_(context.model.blocks[layer].experts.value()),
      activation_(context.model.blocks[layer].mlp.activation),
      layer_(layer),
      intermediate_size_(spec_.hidden_size / context.tensor_ranks()),
      router_(context, "experts.router", spec_, /*is_partial=*/context.tensor_ranks() > 1) {
  const int64_t width = context.model.hidden_size;
  const int64_t branches = spec_.count * (is_gated(activation_) ? 2 : 1);
  up_ = context.table.add({.name = context.prefix + "experts.up.weight",
                           .shape = {branches * spec_.hidden_size, width},
                           .shard_dim = ShardDim::kRows,
                           .sections = std::vector(branches, Section{spec_.hidden_size}),
                           .init_std = context.input_std});
  down_ = context.table.add({.name = context.prefix + "experts.down.weight",
                             .shape = {spec_.count * width, spec_.hidden_size},
                             .shard_dim = ShardDim::kColumns,
                             .init_std = context.output_std});
}

Experts::Saved Experts::reserve(const Pass& pass) const {
  const op::Route route = router_.reserve(pass, pass.batch.size());
  return {route,
          {route.chosen, pass.slot.take(DType::kI32, spec_.count + 1),
           pass.slot.take_like(route.chosen), pass.slot.take(DType::kI32, route.chosen.size())},
          take_rows(pass, pass.slot, (is_gated(activation_) ? 2 : 1) * intermediate_size_)};
}

// As in Megatron, the router's weights apply before the second matmul, so that the backward pass
// does not need the experts' outputs.
void Experts::forward(const Pass& pass, ConstTensor x, const Saved& s, Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const ConstTensor all_x = AllGatheredRows(pass, x).get();
  router_.forward(pass, all_x, s.route);
  pass.run(s.order);

  const Tensor sorted = take_rows(pass, pass.scratch, x.columns());
  const Tensor hidden = take_rows(pass, pass.scratch, intermediate_size_);
  const auto multiply = [&](ConstTensor rows, Param weight, Tensor out) {
    pass.run(
        op::GroupedMatMul{Form::kOutput, rows, pass.params.weight(weight), out, s.order.offsets});
  };
  pass.run(op::Embedding{all_x, s.order.tokens, sorted});
  multiply(sorted, up_, s.projected);
  pass.run(op::Activation{activation_, s.projected, hidden});
  pass.run(op::ScaleRows{hidden, s.route.weights, s.order.rows, hidden});
  multiply(hidden, down_, sorted);
  reduce_rows(pass, y, [&](Partition tokens, Tensor rows) {
    pass.run(op::SumRows{sorted, s.order.rows.part(tokens), rows});
  });
}

// The choices are counted here and not in the forward pass, which recomputation repeats.
void Experts::add_losses(const Pass& pass, op::RouteBackward& through) const {
  const Batch& batch = pass.batch;
  const RouterLosses& losses = batch.router_losses;
  const Tensor counts = pass.scratch.take(
      DType::kF32, {losses.by_sequence ? batch.size() / batch.sequence_length : 1, spec_.count});
  through.counts = counts;
  through.token_weights = token_weights(pass);
  through.loss_scale = batch.loss_scale;
  through.balance_losses = pass.scratch.take_like(through.token_weights);
  if (pass.tensor.rank() == 0) {  // The ranks' gradients are summed.
    through.balance = losses.balance;
    through.z = losses.z;
  }
  pass.run(op::CountChoices{through.forward.chosen, through.token_weights, counts});
  pass.run(op::ColumnSum{counts, batch.router_sums.counts(layer_, spec_.count)});
}

void Experts::backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy,
                       Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const bool trained = needs_input(pass);
  const auto multiply = [&](Form form, ConstTensor a, ConstTensor b, Tensor c) {
    pass.run(op::GroupedMatMul{form, a, b, c, s.order.offsets});
  };
  const auto weigh = [&](Tensor rows) {
    pass.run(op::ScaleRows{rows, s.route.weights, s.order.rows, rows});
  };
  // It holds the rows of dy, then those of x, and then the gradient of those.
  const Tensor sorted = take_rows(pass, pass.scratch, dy.columns());
  const Tensor hidden = take_rows(pass, pass.scratch, intermediate_size_);
  const Tensor d_hidden = pass.scratch.take_like(hidden);
  const Tensor d_projected = pass.scratch.take_like(s.projected);
  const Tensor d_weights = pass.scratch.take_like(s.route.weights);

  pass.run(op::Embedding{AllGatheredRows(pass, dy).get(), s.order.tokens, sorted});
  multiply(Form::kInputGradient, sorted, pass.params.weight(down_), d_hidden);
  pass.run(op::Activation{activation_, s.projected, hidden});
  pass.run(op::DotRows{hidden, d_hidden, s.order.rows, d_weights});
  weigh(d_hidden);
  pass.run(op::ActivationBackward{activation_, s.projected, d_hidden, d_projected});
  const ConstTensor all_x = trained ? AllGatheredRows(pass, x).get() : ConstTensor();
  if (trained) {
    weigh(hidden);
    multiply(Form::kWeightGradient, sorted, hidden, pass.params.gradient(down_));
    pass.run(op::Embedding{all_x, s.order.tokens, sorted});
    multiply(Form::kWeightGradient, d_projected, sorted, pass.params.gradient(up_));
  }
  multiply(Form::kInputGradient, d_projected, pass.params.weight(up_), sorted);

  const RouterSums& sums = pass.batch.router_sums;
  op::RouteBackward through{s.route, d_weights};
  if (sums.all) add_losses(pass, through);
  const ConstTensor d_logits = router_.backward(pass, all_x, through);
  if (sums.all) pass.run(op::Sum{through.balance_losses, sums.balance_loss(layer_)});
  reduce_rows(pass, dx, [&](Partition tokens, Tensor rows) {
    router_.input_gradient(pass, d_logits.part(tokens), rows, /*accumulate=*/false);
    pass.run(op::SumRows{sorted, s.order.rows.part(tokens), rows, /*accumulate=*/true});
  });
}

}  // namespace megalith
