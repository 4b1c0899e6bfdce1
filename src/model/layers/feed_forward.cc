#include "model/layers/feed_forward.h"

namespace megalith {

FeedForward::FeedForward(const LayerContext& context, int64_t layer)
    : hidden_size_(context.model.hidden_size) {
  const LayerSpec& spec = context.model.blocks[layer];
  if (spec.has_mlp()) mlp_.emplace(context, spec.mlp);
  if (!spec.experts) return;
  experts_.emplace(context, layer);
  if (!spec.experts->gates_shared) return;
  const ExpertsSpec one{
      .count = 1, .top_k = 1, .scoring = {.is_sigmoid = true, .normalises = false}};
  gate_.emplace(context, "shared_gate", one, context.table.layout().sequence_parallel);
}

FeedForward::Saved FeedForward::reserve(const Pass& pass) const {
  Saved s;
  if (mlp_) s.mlp = mlp_->reserve(pass);
  if (experts_) s.experts = experts_->reserve(pass);
  if (gate_) {
    s.shared = pass.slot.take(pass.type, pass.residual_shape(hidden_size_));
    s.gate = gate_->reserve(pass, s.shared.rows());
  }
  return s;
}

void FeedForward::forward(const Pass& pass, ConstTensor x, const Saved& s, const Residual& residual,
                          Tensor y) const {
  if (!experts_) return mlp_->forward(pass, x, s.mlp, residual, y);
  experts_->forward(pass, x, s.experts, y);
  if (mlp_) {
    const Arena::Scope scope(pass.scratch);
    const Tensor shared = pass.scratch.take_like(y);
    mlp_->forward(pass, x, s.mlp, {}, gate_ ? s.shared : shared);
    if (gate_) {
      gate_->forward(pass, x, s.gate);
      pass.run(op::ScaleRows{.x = s.shared, .weights = s.gate.weights, .out = shared});
    }
    pass.run(op::DropoutAdd{.branch = shared, .residual = y, .out = y});
  }
  if (residual.stream) pass.run(op::DropoutAdd{y, residual.dropout, residual.stream, y});
}

void FeedForward::backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy,
                           Tensor dx) const {
  if (!experts_) return mlp_->backward(pass, x, s.mlp, dy, dx);
  experts_->backward(pass, x, s.experts, dy, dx);
  if (!mlp_) return;
  const Arena::Scope scope(pass.scratch);
  if (gate_) {
    const Tensor d_weights = pass.scratch.take_like(s.gate.weights);
    const Tensor d_shared = pass.scratch.take_like(dy);
    pass.run(op::DotRows{.a = s.shared, .b = dy, .sums = d_weights});
    gate_->input_gradient(pass, gate_->backward(pass, x, {s.gate, d_weights}), dx,
                          /*accumulate=*/true);
    pass.run(op::ScaleRows{.x = dy, .weights = s.gate.weights, .out = d_shared});
    dy = d_shared;
  }
  const Tensor through_shared = pass.scratch.take_like(dx);
  mlp_->backward(pass, x, s.mlp, dy, through_shared);
  pass.run(op::DropoutAdd{.branch = through_shared, .residual = dx, .out = dx});
}

}  // namespace megalith
