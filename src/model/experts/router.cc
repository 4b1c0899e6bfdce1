#include "model/experts/router.h"

namespace megalith {
namespace {

// [tokens] fp32: each token's weight in the loss, which is 0 for padding.
ConstTensor token_weights(const Pass& pass) {
  const Batch& batch = pass.batch;
  const Tensor weights = pass.scratch.take(DType::kF32, {batch.size(), 1});
  if (!batch.scored_rows) return batch.weights;
  pass.run(op::Embedding{batch.weights.as(DType::kF32, {batch.weights.size(), 1}),
                         batch.scored_rows, weights});
  return weights.as(DType::kF32, batch.size());
}

// Returns x if it is absent or has that type, and else a copy in the scratch arena.
ConstTensor in_type(const Pass& pass, DType type, ConstTensor x) {
  if (!x || x.type() == type) return x;
  const Tensor out = pass.scratch.take(type, x.shape());
  pass.run(op::Cast{x, out});
  return out;
}

}  // namespace

Router::Router(const LayerContext& context, const std::string& name, const ExpertsSpec& spec,
               ReductionGroup reduction, std::optional<int64_t> layer)
    : spec_(spec), layer_(layer) {
  const auto add = [&](const std::string& full_name, ParamSpec param) {
    param.name = context.prefix + full_name;
    param.reduction = reduction;
    return context.table.add(param);
  };
  weight_ = add(name + ".weight",
                {.shape = {spec.count, context.model.hidden_size}, .init_std = context.input_std});
  if (spec.bias) bias_ = add(name + ".bias", {.shape = spec.count});
  if (spec.has_own_norms) factors_ = add("experts.factors", {.shape = spec.count, .constant = 1});
  if (spec.has_choice_bias)
    choice_bias_ = add(std::string(kChoiceBias),
                       {.shape = spec.count, .is_buffer = true, .is_always_fp32 = true});
}

Router::Saved Router::reserve(const Pass& pass, int64_t tokens, Partition own) const {
  const Shape choices(own.count * tokens, spec_.top_k);
  return {pass.slot.take(DType::kF32, {tokens, spec_.count}), pass.slot.take(DType::kI32, choices),
          pass.slot.take(DType::kF32, choices), own};
}

op::Route Router::route(const Pass& pass, const Saved& s) const {
  const auto wide = [&](Param param) {
    return in_type(pass, DType::kF32, pass.params.weight(param));
  };
  return {spec_.scoring, s.logits,           s.chosen.part(s.own), s.weights.part(s.own),
          wide(bias_),   wide(choice_bias_), wide(factors_)};
}

void Router::forward(const Pass& pass, ConstTensor x, const Saved& s) const {
  const Arena::Scope scope(pass.scratch);
  pass.run(
      op::MatMul{.a = x, .b = pass.params.weight(weight_), .c = s.logits, .transpose_b = true});
  pass.run(route(pass, s));
}

// The choices are counted in the backward pass, since recomputation repeats the forward one.
op::CountChoices Router::count_loads(const Pass& pass, const op::Route& routed,
                                     int64_t layer) const {
  using Loads = RouterLosses::Loads;
  const Batch& batch = pass.batch;
  const RouterLosses& losses = batch.router_losses;
  const int64_t tokens = pass.all_tokens(),
                run = losses.loads == Loads::kOfSequence ? batch.sequence_length : tokens;
  op::CountChoices loads{routed.chosen,
                         token_weights(pass),
                         {run, pass.context().first(tokens)},
                         pass.scratch.take(DType::kF32, {tokens / run, spec_.count})};
  pass.run(loads);
  pass.run(op::ColumnSum{loads.counts, batch.router_sums.counts(layer, spec_.count)});

  // As in Megatron, the balance loss counts what the scores alone would choose.
  if (choice_bias_ || spec_.scoring.groups > 0) {
    const op::Route plain{{.is_sigmoid = true},
                          routed.logits,
                          pass.scratch.take_like(routed.chosen),
                          pass.scratch.take_like(routed.weights)};
    pass.run(plain);
    loads.chosen = plain.chosen;
    pass.run(loads);
  }
  Group& counters = losses.loads == Loads::kOfStep ? pass.mesh.replicas() : pass.mesh.context();
  counters.run(collective::AllReduce{loads.counts}, pass.queue);
  if (losses.loads == Loads::kOfStep) {
    const Tensor so_far = batch.router_sums.loads_so_far(layer, spec_.count);
    pass.run(op::ColumnSum{loads.counts, so_far});
    loads.counts = so_far.as(DType::kF32, loads.counts.shape());
  }
  return loads;
}

void Router::backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor d_weights,
                      Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Batch& batch = pass.batch;
  const Tensor d_factors = pass.params.gradient(factors_), d_bias = pass.params.gradient(bias_);
  op::RouteBackward through{route(pass, s), d_weights, pass.scratch.take_like(s.logits),
                            d_factors ? pass.scratch.take_like(s.logits) : Tensor()};
  if (layer_ && batch.router_sums.all) {
    through.loads = count_loads(pass, through.forward, *layer_);
    through.loss_scale = batch.loss_scale;
    through.balance_losses = pass.scratch.take_like(through.loads.token_weights);
    if (pass.tensor.rank() == 0) {  // The ranks' gradients are summed.
      through.balance = batch.router_losses.balance;
      through.z = batch.router_losses.z;
    }
  }
  pass.run(through);
  if (through.balance_losses)
    pass.run(op::Sum{through.balance_losses, batch.router_sums.balance_loss(layer_.value())});
  if (d_factors) pass.run(op::ColumnSum{through.d_factors, d_factors});
  if (d_bias) pass.run(op::ColumnSum{through.d_logits, d_bias});

  const ConstTensor d_logits = in_type(pass, pass.type, through.d_logits);
  if (const Tensor gradient = pass.params.gradient(weight_))
    pass.run(
        op::MatMul{.a = d_logits, .b = x, .c = gradient, .transpose_a = true, .accumulate = true});
  pass.run(
      op::MatMul{.a = d_logits, .b = pass.params.weight(weight_), .c = dx, .accumulate = true});
}

}  // namespace megalith
