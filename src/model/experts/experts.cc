#include "model/experts/experts.h"

#include "model/layers/stream.h"

namespace megalith {
namespace {

// Returns the rows of all the expert ranks: x itself, or a tensor in the scratch arena.
ConstTensor gather_over_experts(const Pass& pass, ConstTensor x) {
  Group& ranks = pass.mesh.experts();
  if (!x || ranks.size() == 1) return x;
  const Tensor all = pass.scratch.take(x.type(), {ranks.size() * x.rows(), x.columns()});
  pass.run(op::Copy{x, all.part(ranks.place())});
  ranks.run(collective::AllGather{all}, pass.queue);
  return all;
}

bool is_alone(const Pass& pass) {
  return pass.mesh.experts().size() == 1 && pass.tensor.size() == 1;
}

// A place for this rank's terms of the residual-stream tensor y, for the tokens of `ranks` ranks.
Tensor take_terms(const Pass& pass, int ranks, Tensor y) {
  if (is_alone(pass)) return y;
  return pass.scratch.take(pass.type, {ranks * pass.batch.size(), y.columns()});
}

// Returns this rank's part, which holds the sum.
Tensor sum_over_experts(const Pass& pass, Tensor terms) {
  pass.mesh.experts().run(collective::ReduceScatter{terms}, pass.queue);
  return terms.part(pass.mesh.experts().place());
}

void sum_over_tensor_ranks(const Pass& pass, ConstTensor terms, Tensor y) {
  if (is_alone(pass)) return;
  reduce_rows(pass, y, [&](Partition tokens, Tensor rows) {
    pass.run(op::Copy{terms.part(tokens), rows});
  });
}

}  // namespace

Experts::Experts(const LayerContext& context, int64_t layer)
    : model_(context.model),
      spec_(model_.blocks[layer].experts.value()),
      activation_(model_.blocks[layer].mlp.activation),
      share_(context.table.place().expert),
      intermediate_size_(spec_.hidden_size / context.tensor_ranks()),
      router_(context, "experts.router", spec_, ReductionGroup::kDataAndTensor, layer),
      up_(context, expert_linears(model_.hidden_size, model_.blocks[layer]).in, spec_.count, layer),
      down_(context, expert_linears(model_.hidden_size, model_.blocks[layer]).out, spec_.count,
            layer) {}

// The expert ranks' tokens go through the experts in this many equal turns. It does not depend on
// the size of the micro-batch, so a short one never needs more memory than was planned.
int Experts::turns(const Pass& pass) const {
  if (saves_projection()) return 1;
  const int64_t rows = headroom() * spec_.top_k * pass.batch.sequence_length / pass.context().count;
  const int64_t bytes = rows * (model_.hidden_size + 5 * intermediate_size_) * size_of(pass.type);
  int turns = 1;
  while (turns < share_.count &&
         (share_.count % turns != 0 || bytes > turns * pass.mesh.layout().expert_bytes))
    ++turns;
  return turns;
}

Experts::Projected Experts::take_projected(const Pass& pass, Arena& arena,
                                           ConstTensor chosen) const {
  op::SortByExpert order{.chosen = chosen,
                         .offsets = arena.take(DType::kI32, share_.size(spec_.count) + 1),
                         .rows = arena.take_like(chosen),
                         .share = share_,
                         .multiple = up_.fp8(pass) ? up_.fp8(pass)->multiple() : 1};
  order.choices = arena.take(DType::kI32, order.most_rows());
  return {order, arena.take(pass.type, {order.most_rows(),
                                        (is_gated(activation_) ? 2 : 1) * intermediate_size_})};
}

Experts::Saved Experts::reserve(const Pass& pass) const {
  const Router::Saved router = router_.reserve(pass, pass.batch.size(), share_);
  return {router,
          saves_projection() ? take_projected(pass, pass.slot, router.chosen) : Projected()};
}

void Experts::project(const Pass& pass, ConstTensor x, Tensor sorted_x,
                      const Projected& projected) const {
  const auto& [order, values] = projected;
  pass.run(order);
  pass.run(op::SpreadRows{order, x, sorted_x});
  up_.forward(pass, order, sorted_x, values);
}

// As in Megatron, the router's weights apply before the second matmul, so that the backward pass
// does not need the experts' outputs.
op::ExpertActivation Experts::activation(const Pass& pass, const Projected& projected,
                                         ConstTensor weights) const {
  return {
      projected.order, activation_,
      spec_.clamp,     projected.values,
      weights,         pass.scratch.take(pass.type, {projected.values.rows(), intermediate_size_})};
}

void Experts::run_turn(const Pass& pass, const Saved& s, Partition turn, ConstTensor x,
                       Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const Projected projected = saves_projection()
                                  ? s.projected
                                  : take_projected(pass, pass.scratch, s.router.chosen.part(turn));
  const op::SortByExpert& order = projected.order;
  const Tensor sorted = pass.scratch.take(pass.type, {order.most_rows(), model_.hidden_size});
  project(pass, x.part(turn), sorted, projected);
  const op::ExpertActivation hidden = activation(pass, projected, s.router.weights.part(turn));
  pass.run(hidden);
  down_.forward(pass, order, hidden.y, sorted, hidden.weights);
  pass.run(op::SumRows{sorted, order.rows, y.part(turn)});
}

void Experts::forward(const Pass& pass, const Inputs& x, const Saved& s, Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const ConstTensor own_x = AllGatheredRows(pass, x.experts).get();
  router_.forward(pass, x.router ? AllGatheredRows(pass, x.router).get() : own_x, s.router);
  for (const Tensor each : {s.router.chosen, s.router.weights})
    pass.mesh.experts().run(collective::AllGather{each}, pass.queue);

  const ConstTensor all_x = gather_over_experts(pass, own_x);
  const Tensor terms = take_terms(pass, share_.count, y);
  for (Partition turn{0, turns(pass)}; turn.index < turn.count; ++turn.index)
    run_turn(pass, s, turn, all_x, terms);
  sum_over_tensor_ranks(pass, sum_over_experts(pass, terms), y);
}

void Experts::run_turn_backward(const Pass& pass, const Saved& s, Partition turn, ConstTensor x,
                                ConstTensor dy, Tensor dx, Tensor d_weights) const {
  const Arena::Scope scope(pass.scratch);
  const Projected projected = saves_projection()
                                  ? s.projected
                                  : take_projected(pass, pass.scratch, s.router.chosen.part(turn));
  const op::SortByExpert& order = projected.order;
  // It holds the rows of x or of dy, as each is needed, and at last the gradient of x's.
  const Tensor sorted = pass.scratch.take(pass.type, {order.most_rows(), model_.hidden_size});
  if (!saves_projection()) project(pass, x.part(turn), sorted, projected);
  const op::ExpertActivation hidden = activation(pass, projected, s.router.weights.part(turn));
  const Tensor d_projected = pass.scratch.take_like(projected.values);

  pass.run(op::SpreadRows{order, dy.part(turn), sorted});
  down_.bias_backward(pass, order, sorted, hidden.weights, d_weights.part(turn));
  down_.input_gradient(pass, order, sorted, hidden.y);
  pass.run(op::ExpertActivationBackward{hidden, hidden.y, d_projected, d_weights.part(turn)});
  if (down_.is_trained(pass)) down_.add_gradients(pass, order, hidden.y, sorted);
  if (up_.is_trained(pass)) {
    pass.run(op::SpreadRows{order, x.part(turn), sorted});
    up_.add_gradients(pass, order, sorted, d_projected);
    up_.bias_backward(pass, order, d_projected);
  }
  up_.input_gradient(pass, order, d_projected, sorted);
  pass.run(op::SumRows{sorted, order.rows, dx.part(turn)});
}

void Experts::backward(const Pass& pass, const Inputs& x, const Saved& s, ConstTensor dy, Tensor dx,
                       Tensor d_router_x) const {
  const Arena::Scope scope(pass.scratch);
  const auto gathered = [&](ConstTensor rows) {
    return needs_input(pass) ? AllGatheredRows(pass, rows).get() : ConstTensor();
  };
  const ConstTensor own_x = gathered(x.experts), all_x = gather_over_experts(pass, own_x);
  const ConstTensor all_dy = gather_over_experts(pass, AllGatheredRows(pass, dy).get());
  const Tensor terms = take_terms(pass, share_.count, dx),
               d_weights = pass.scratch.take_like(s.router.weights);
  pass.run(op::Fill{d_weights});
  for (Partition turn{0, turns(pass)}; turn.index < turn.count; ++turn.index)
    run_turn_backward(pass, s, turn, all_x, all_dy, terms, d_weights);

  const Tensor own_terms = sum_over_experts(pass, terms);
  const Tensor router_terms = x.router ? take_terms(pass, 1, d_router_x) : own_terms;
  if (x.router) pass.run(op::Fill{router_terms});
  router_.backward(pass, x.router ? gathered(x.router) : own_x, s.router,
                   sum_over_experts(pass, d_weights), router_terms);
  sum_over_tensor_ranks(pass, own_terms, dx);
  if (x.router) sum_over_tensor_ranks(pass, router_terms, d_router_x);
}

}  // namespace megalith
