#include "model/layers/mlp.h"

namespace megalith {

Mlp::Mlp(const LayerContext& context, const MlpSpec& spec)
    : spec_(spec),
      intermediate_size_(spec.hidden_size / context.tensor_ranks()),
      up_(context, mlp_linears(context.model.hidden_size, spec).in),
      down_(context, mlp_linears(context.model.hidden_size, spec).out) {}

Mlp::Saved Mlp::reserve(const Pass& pass) const {
  return {pass.keep((spec_.gated() ? 2 : 1) * intermediate_size_), up_.reserve(pass),
          down_.reserve(pass)};
}

void Mlp::forward(const Pass& pass, ConstTensor x, const Saved& s, const Residual& residual,
                  Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor hidden = pass.temporary(intermediate_size_);
  const op::Activation activation{spec_.activation, s.projected, hidden};
  const std::optional<op::Quantize> cast = down_.fuse_cast(pass, s.down, activation);
  up_.forward(pass, x, s.up, s.projected, cast ? Op(*cast) : activation);
  down_.forward(pass, cast ? cast->out : hidden, s.down, y, residual);
}

void Mlp::backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy,
                   Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor d_up = pass.scratch.take_like(s.projected);
  const int64_t mark = pass.scratch.used();
  const Tensor hidden = down_.needs_input(pass) ? pass.temporary(intermediate_size_) : Tensor();
  const Tensor d_hidden = spec_.gated() ? pass.temporary(intermediate_size_) : d_up;
  const op::ActivationBackward activation{spec_.activation, s.projected, d_hidden, d_up, hidden};
  const std::optional<op::Quantize> cast = up_.fuse_cast(pass, activation);
  down_.backward(pass, hidden, s.down, dy, d_hidden, cast ? Op(*cast) : activation);
  if (!cast) pass.scratch.rewind(mark);  // A cast's output lies past the mark.
  up_.backward(pass, x, s.up, cast ? cast->out : d_up, dx);
}

}  // namespace megalith
