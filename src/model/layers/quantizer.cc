#include "model/layers/quantizer.h"

namespace megalith {

Quantizer::Quantizer(const Pass& pass, Param weight, Operand operand, Tensor amax) : pass_(pass) {
  const ParamTable& table = pass.params.table();
  if (!table[weight].fp8_scaling) return;
  const Fp8Settings& fp8 = pass.fp8.value();
  const bool is_weight = operand == Operand::kWeight;
  casts_rows_ = true;
  casts_columns_ = is_weight || fp8.weight_gradients;
  if (operand == Operand::kGradient) type_ = fp8.gradient_type;
  if (fp8.by_blocks()) {
    scaling_ = is_weight ? Scaling::kBlock : Scaling::kVector;
    return;
  }
  if (!is_weight) {
    const int64_t entry = DelayedAmax::kPerWeight * table.position(weight).fp8_index +
                          (operand == Operand::kGradient);
    delayed_ = pass.batch.delayed.amax.slice(entry, 1);
    seen_ = pass.batch.delayed.seen.slice(entry, 1);
  }
  if (!delayed_) measured_ = amax;
}

void Quantizer::measure(ConstTensor x, bool is_stream) const {
  if (!measured_ || is_fp8(x.type())) return;
  pass_.run(op::Fill{measured_});
  pass_.run(op::Amax{x, measured_});
  if (is_stream && pass_.local_tokens.count > 1)
    pass_.tensor.run(collective::AllReduce{measured_, /*maximum=*/true}, pass_.queue);
}

Scaled Quantizer::take(Shape shape, int parts) const {
  return {pass_.scratch.take(type_, shape),
          pass_.scratch.take(DType::kF32, scales_shape(shape, scaling_, parts)), scaling_};
}

op::Quantize Quantizer::cast(ConstTensor x, Scaled out, Scaled transposed) const {
  return {x, delayed_ ? delayed_ : ConstTensor(measured_), out, transposed, seen_};
}

ConstScaled Quantizer::rows(const ConstScaled& x, int parts) const {
  if (!casts_rows_ || x.is_fp8()) return x;
  const Scaled out = take(x.values.shape(), parts);
  pass_.run(cast(x.values, out));
  return out;
}

ConstScaled Quantizer::columns(const ConstScaled& x) const {
  if (!casts_columns_) return x;
  const Scaled out = take({x.values.columns(), x.values.rows()});
  x.is_fp8() ? pass_.run(op::Transpose{x, out}) : pass_.run(cast(x.values, {}, out));
  return out;
}

std::pair<ConstScaled, ConstScaled> Quantizer::rows_and_columns(const ConstScaled& x,
                                                                bool wants_columns,
                                                                int parts) const {
  if (!wants_columns) return {rows(x, parts), {}};
  if (!casts_columns_ || x.is_fp8()) return {rows(x, parts), columns(x)};
  const Scaled out = take(x.values.shape(), parts);
  const Scaled transposed = take({x.values.columns(), x.values.rows()});
  pass_.run(cast(x.values, out, transposed));
  return {out, transposed};
}

std::optional<op::Quantize> Quantizer::fused_with(const op::Activation& activation) const {
  if (!delayed_) return std::nullopt;
  op::Quantize fused = cast(activation.y, take(activation.y.shape()));
  fused.activation = activation;
  return fused;
}

std::optional<op::Quantize> Quantizer::fused_with(const op::ActivationBackward& activation) const {
  if (!delayed_) return std::nullopt;
  op::Quantize fused = cast(activation.dx, take(activation.dx.shape()));
  fused.activation_backward = activation;
  return fused;
}

}  // namespace megalith
