#include "model/experts/feed_forward.h"

namespace megalith {

FeedForward::FeedForward(const LayerContext& context, int64_t layer)
    : hidden_size_(context.model.hidden_size) {
  const LayerSpec& spec = context.model.blocks[layer];
  if (spec.has_mlp()) mlp_.emplace(context, spec.mlp);
  if (!spec.experts) return;
  experts_.emplace(context, layer);
  if (spec.experts->gates_shared) {
    const ExpertsSpec one{
        .count = 1, .top_k = 1, .scoring = {.is_sigmoid = true, .normalises = false}};
    gate_.emplace(context, "shared_gate", one, context.of_stream());
  }
  if (spec.experts->has_own_norms) {
    norms_ = OwnNorms{{context, "experts.router_norm", spec.norm},
                      {context, "experts.norm", spec.norm},
                      {context, "experts.post_norm", spec},
                      {context, "mlp.post_norm", spec}};
  }
}

FeedForward::Saved FeedForward::reserve(const Pass& pass) const {
  Saved s;
  if (mlp_) s.mlp = mlp_->reserve(pass);
  if (experts_) s.experts = experts_->reserve(pass);
  if (gate_) {
    s.shared = pass.slot.take(pass.type, pass.residual_shape(hidden_size_));
    s.gate = gate_->reserve(pass, s.shared.rows());
  }
  if (norms_) {
    s.stats = Norm::reserve_stats(pass);
    s.after_experts = norms_->after_experts.reserve(pass, hidden_size_);
    s.after_shared = norms_->after_shared.reserve(pass, hidden_size_);
  }
  return s;
}

Experts::Inputs FeedForward::experts_inputs(const Pass& pass, const Input& x,
                                            const Saved& s) const {
  if (!norms_) return {x.normed};
  const Tensor for_experts = pass.scratch.take_like(x.stream),
               for_router = pass.scratch.take_like(x.stream);
  norms_->experts.forward(pass, x.stream, s.stats, for_experts);
  norms_->router.forward(pass, x.stream, s.stats, for_router);
  pass.run(op::Scale{for_router, for_router, router_factor()});
  return {for_experts, for_router};
}

void FeedForward::forward(const Pass& pass, const Input& x, const Saved& s,
                          const Residual& residual, Tensor y) const {
  if (!experts_) return mlp_->forward(pass, x.normed, s.mlp, residual, y);
  const Arena::Scope scope(pass.scratch);
  experts_->forward(pass, experts_inputs(pass, x, s), s.experts,
                    PostNorm::input(s.after_experts, y));
  if (norms_) norms_->after_experts.forward(pass, s.after_experts, y);
  if (mlp_) {
    const Tensor shared = pass.scratch.take_like(y);
    mlp_->forward(pass, x.normed, s.mlp, {},
                  gate_ ? s.shared : PostNorm::input(s.after_shared, shared));
    if (norms_) norms_->after_shared.forward(pass, s.after_shared, shared);
    if (gate_) {
      gate_->forward(pass, x.normed, s.gate);
      pass.run(op::ScaleRows{s.shared, s.gate.weights, shared});
    }
    pass.run(op::DropoutAdd{.branch = shared, .residual = y, .out = y});
  }
  if (residual.stream) pass.run(op::DropoutAdd{y, residual.dropout, residual.stream, y});
}

void FeedForward::shared_backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy,
                                  Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  if (norms_) dy = norms_->after_shared.backward(pass, s.after_shared, dy);
  if (!gate_) return mlp_->backward(pass, x, s.mlp, dy, dx);
  const Tensor d_weights = pass.scratch.take_like(s.gate.weights),
               d_shared = pass.scratch.take_like(dy);
  pass.run(op::HeadDot{s.shared, dy, {.offset = 1}, d_weights.as(DType::kF32, d_weights.size())});
  pass.run(op::ScaleRows{dy, s.gate.weights, d_shared});
  mlp_->backward(pass, x, s.mlp, d_shared, dx);
  gate_->backward(pass, x, s.gate, d_weights, dx);
}

ConstTensor FeedForward::backward(const Pass& pass, const Input& x, const Saved& s, ConstTensor dy,
                                  Tensor d_normed, ConstTensor d_stream) const {
  if (mlp_) shared_backward(pass, x.normed, s, dy, d_normed);
  if (!experts_) return d_stream;
  const Tensor sum = norms_ ? pass.scratch.take_like(dy) : Tensor();
  const Arena::Scope scope(pass.scratch);
  const Tensor dx = mlp_ ? pass.scratch.take_like(dy) : d_normed;
  if (!norms_) {
    experts_->backward(pass, {x.normed}, s.experts, dy, dx, {});
    if (mlp_) pass.run(op::DropoutAdd{.branch = dx, .residual = d_normed, .out = d_normed});
    return d_stream;
  }
  const Tensor d_router_x = pass.scratch.take_like(dy), partial = pass.scratch.take_like(dy);
  experts_->backward(pass, experts_inputs(pass, x, s), s.experts,
                     norms_->after_experts.backward(pass, s.after_experts, dy), dx, d_router_x);
  pass.run(op::Scale{d_router_x, d_router_x, router_factor()});
  norms_->experts.backward(pass, x.stream, s.stats, dx, d_stream, partial);
  norms_->router.backward(pass, x.stream, s.stats, d_router_x, partial, sum);
  return sum;
}

}  // namespace megalith
