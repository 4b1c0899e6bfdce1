#include "model/layers/linear.h"

#include "model/layers/stream.h"

namespace megalith {
namespace {

std::vector<Section> fused_sections(const LinearShape& shape) {
  return shape.sections.size() > 1 ? sections_of(shape) : std::vector<Section>();
}

Param add_weight(const LayerContext& context, const LinearShape& shape) {
  const bool is_sharded = shape.shard_dim != ShardDim::kNone;
  return context.table.add(
      {.name = context.prefix + shape.name + ".weight",
       .shape = {shape.out(), shape.in},
       .shard_dim = shape.shard_dim,
       .sections = fused_sections(shape),
       .reduction = is_sharded ? ReductionGroup::kData : context.of_stream(),
       .init_std = shape.shard_dim == ShardDim::kColumns ? context.output_std : context.input_std,
       .is_linear = is_sharded});
}

// A row-parallel bias is added to the residual stream, so its gradient is summed as a norm's is.
Param add_bias(const LayerContext& context, const LinearShape& shape) {
  if (!shape.bias) return {};
  const bool is_sharded = shape.shard_dim == ShardDim::kRows;
  return context.table.add({.name = context.prefix + shape.name + ".bias",
                            .shape = shape.out(),
                            .shard_dim = is_sharded ? ShardDim::kRows : ShardDim::kNone,
                            .sections = fused_sections(shape),
                            .reduction = is_sharded ? ReductionGroup::kData : context.of_stream()});
}

// c = a·b, with the given transposes. In FP8 the quantizers have made those already.
op::MatMul product(const ConstScaled& a, bool transpose_a, const ConstScaled& b, bool transpose_b,
                   Tensor c) {
  op::MatMul matmul{.a = a.values, .b = b.values, .c = c};
  matmul.transpose_a = transpose_a && !a.is_fp8();
  matmul.transpose_b = transpose_b || b.is_fp8();
  if (a.is_fp8()) matmul.fp8 = {a.scales, b.scales, a.scaling, b.scaling};
  return matmul;
}

// As in Transformer Engine, only this matmul uses fast accumulation, and not with block scaling.
op::MatMul forward_product(const ConstScaled& x, const ConstScaled& weight, Tensor y) {
  op::MatMul matmul = product(x, false, weight, true, y);
  if (matmul.fp8) matmul.fp8->fast_accumulation = x.scaling == Scaling::kTensor;
  return matmul;
}

// Moves `next` into a matmul's epilogue, if it is of that kind and the matmul is not one of
// several.
template <typename Epilogue>
void fuse(std::optional<Op>& next, Partition tokens, std::optional<Epilogue>& epilogue) {
  if (!next || tokens.count > 1 || !std::holds_alternative<Epilogue>(*next)) return;
  epilogue = std::get<Epilogue>(*std::exchange(next, std::nullopt));
}

// How many calls reduce_rows() makes.
int parts_in(const Pass& pass) { return pass.overlap ? pass.tensor.size() : 1; }

// Calls body() with a pass in which this rank's rows of the residual stream are the whole batch.
template <typename Body>
auto on_own_rows(const Pass& pass, const Body& body) {
  Batch batch = pass.batch;
  batch.first_token += pass.local_tokens.first(batch.size());
  batch.tokens = batch.tokens.part(pass.local_tokens);
  const Mesh& alone = Mesh::single();
  return body(Pass{pass.queue,
                   alone,
                   alone.tensor(),
                   {},
                   /*overlap=*/false,
                   pass.params,
                   batch,
                   pass.rotary,
                   pass.type,
                   pass.fp8,
                   pass.slot,
                   pass.scratch});
}

}  // namespace

Linear::Linear(const LayerContext& context, const LinearShape& shape)
    : weight_(add_weight(context, shape)),
      bias_(add_bias(context, shape)),
      adapters_(context, shape) {}

Linear::Saved Linear::reserve(const Pass& pass) const {
  const Tensor low = adapters_.take_low_rank(pass, pass.slot);
  if (!pass.params.table()[weight_].fp8_scaling) return {low};
  const Tensor amax = pass.slot.take(DType::kF32, 2);
  return {low, amax.slice(0, 1), amax.slice(1, 1)};
}

Quantizer Linear::input_quantizer(const Pass& pass, const Saved& s) const {
  return {pass, weight_, Quantizer::Operand::kInput, s.input_amax};
}

Quantizer Linear::gradient_quantizer(const Pass& pass) const {
  return {pass, weight_, Quantizer::Operand::kGradient,
          pass.fp8 ? pass.scratch.take(DType::kF32, 1) : Tensor()};
}

// A 4-bit weight is dequantised into the scratch arena for each use.
ConstScaled Linear::dense_weight(const Pass& pass) const {
  if (!is_four_bit(pass)) return pass.params.scaled_weight(weight_);
  const FourBitMatrix weight = pass.params.four_bit_weight(weight_);
  const Tensor dense = pass.scratch.take(pass.type, weight.shape());
  pass.run(op::Dequantize{weight, dense});
  return dense;
}

void Linear::run_forward(const Pass& pass, const op::MatMul& matmul) const {
  if (matmul.b.type() != DType::k4Bit) return pass.run(matmul);
  const Tensor y = matmul.c.whole();
  pass.run(op::FourBitMatMul{matmul.a.whole(), pass.params.four_bit_weight(weight_), matmul.bias,
                             matmul.accumulate ? ConstTensor(y) : matmul.residual, y});
  if (matmul.activation) pass.run(*matmul.activation);
}

ConstScaled Linear::forward_weight(const Pass& pass, const Saved& s) const {
  if (is_four_bit(pass) && pass.batch.cache && pass.batch.size() <= op::FourBitMatMul::kMostRows)
    return pass.params.weight(weight_);
  const Quantizer quantizer(pass, weight_, Quantizer::Operand::kWeight, s.weight_amax);
  const ConstScaled weight = dense_weight(pass);
  quantizer.measure(weight.values);
  return quantizer.rows(weight);
}

ConstScaled Linear::backward_weight(const Pass& pass, const Saved& s) const {
  return Quantizer(pass, weight_, Quantizer::Operand::kWeight, s.weight_amax)
      .columns(dense_weight(pass));
}

void Linear::add_gradients(const Pass& pass, const ConstScaled& x, const ConstScaled& dy,
                           ConstTensor bias_dy) const {
  op::MatMul matmul = product(dy, true, x, false, pass.params.gradient(weight_));
  matmul.accumulate = true;
  const op::ColumnSum bias_gradient{bias_dy, pass.params.gradient(bias_)};
  // The matmul can sum the bias's rows only if dy was neither cast nor gathered.
  const bool fuses = bias_dy.address() == dy.values.address() && op::is_like(bias_dy, dy.values);
  if (bias_ && fuses) matmul.bias_gradient = bias_gradient;
  pass.run(matmul);
  if (bias_ && !fuses) pass.run(bias_gradient);
}

void ColumnLinear::forward(const Pass& pass, ConstTensor x, const Saved& s, Tensor y,
                           std::optional<Op> next) const {
  const Arena::Scope scope(pass.scratch);
  const ConstScaled weight = forward_weight(pass, s);
  const Quantizer input = input_quantizer(pass, s);
  input.measure(x, /*is_stream=*/true);
  adapters_.project_down(pass, x, s.low);
  all_gather_rows(pass, input.rows(x), [&](Partition tokens, const ConstScaled& rows) {
    op::MatMul matmul = forward_product(rows, weight, y.part(tokens));
    matmul.bias = pass.params.weight(bias_);
    matmul.accumulate = adapters_.project_up(pass, tokens, s.low, y.part(tokens));
    fuse(next, tokens, matmul.activation);
    run_forward(pass, matmul);
  });
  if (next) pass.run(*next);
}

// With sequence parallelism only this rank's rows of x were saved. The all-gather of x overlaps the
// matmul for dx, and the reduction of dx overlaps the matmul for the weight's gradient.
void ColumnLinear::backward(const Pass& pass, ConstTensor x, const Saved& s, const ConstScaled& dy,
                            Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const bool trained = is_trained(pass);
  const Quantizer input = input_quantizer(pass, s), gradient = gradient_quantizer(pass);
  const Tensor d_low = adapters_.project_up_backward(pass, dy.values);
  std::optional<AllGatheredRows> all_x;
  ConstScaled local_x = x;
  if (trained) {
    if (pass.local_tokens.count > 1 && input.can_transpose()) local_x = input.rows(x);
    all_x.emplace(pass, local_x.values);
  }

  const ConstScaled weight = backward_weight(pass, s);
  gradient.measure(dy.values);
  ConstScaled dy_rows, dy_columns;
  std::tie(dy_rows, dy_columns) = gradient.rows_and_columns(dy, trained, parts_in(pass));
  reduce_rows(
      pass, dx,
      [&](Partition tokens, Tensor rows) {
        op::MatMul matmul = product(dy_rows.part(tokens), false, weight, false, rows);
        matmul.accumulate = adapters_.project_down_backward(pass, tokens, d_low, rows);
        pass.run(matmul);
      },
      [&] {
        adapters_.add_gradients(pass, x, s.low, dy.values, d_low);
        if (!all_x) return;
        add_gradients(pass, input.columns({all_x->get(), local_x.scales, local_x.scaling}),
                      dy_columns, dy.values);
      });
}

std::optional<op::Quantize> ColumnLinear::fuse_cast(const Pass& pass,
                                                    const op::ActivationBackward& makes_dy) const {
  const Quantizer gradient(pass, weight_, Quantizer::Operand::kGradient, {});
  if (adapters_ || (is_trained(pass) && (bias_ || !gradient.can_transpose()))) return std::nullopt;
  return gradient.fused_with(makes_dy);
}

Linear::Saved ReplicatedLinear::reserve(const Pass& pass) const {
  return on_own_rows(pass, [&](const Pass& own) { return whole_.reserve(own); });
}

void ReplicatedLinear::forward(const Pass& pass, ConstTensor x, const Linear::Saved& s,
                               Tensor y) const {
  on_own_rows(pass, [&](const Pass& own) { whole_.forward(own, x, s, y); });
}

void ReplicatedLinear::backward(const Pass& pass, ConstTensor x, const Linear::Saved& s,
                                ConstTensor dy, Tensor dx) const {
  on_own_rows(pass, [&](const Pass& own) { whole_.backward(own, x, s, dy, dx); });
}

void RowLinear::forward(const Pass& pass, const ConstScaled& x, const Saved& s, Tensor y,
                        const Residual& residual) const {
  const Arena::Scope scope(pass.scratch);
  const ConstScaled weight = forward_weight(pass, s);
  const Quantizer input = input_quantizer(pass, s);
  input.measure(x.values);
  const ConstScaled x_rows = input.rows(x, parts_in(pass));
  adapters_.project_down(pass, x.values, s.low);
  // A matmul can fuse only one addend, and with adapters their term is that addend.
  const bool fuses = !adapters_ && !residual.dropout && pass.tensor.size() == 1;
  reduce_rows(pass, y, [&](Partition tokens, Tensor rows) {
    op::MatMul matmul = forward_product(x_rows.part(tokens), weight, rows);
    if (pass.tensor.rank() == 0) matmul.bias = pass.params.weight(bias_);
    if (fuses) matmul.residual = residual.stream;
    matmul.accumulate = adapters_.project_up(pass, tokens, s.low, rows);
    run_forward(pass, matmul);
  });
  if (residual.stream && !fuses) pass.run(op::DropoutAdd{y, residual.dropout, residual.stream, y});
}

void RowLinear::backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy, Tensor dx,
                         std::optional<Op> next) const {
  const Arena::Scope scope(pass.scratch);
  const bool trained = is_trained(pass), gathers = pass.local_tokens.count > 1;
  const Quantizer gradient = gradient_quantizer(pass);
  const ConstScaled weight = backward_weight(pass, s);
  const Tensor d_low = adapters_.project_up_backward(pass, dy);

  // dy is cast before it is gathered, unless its transpose must be made from all of it in more
  // bits.
  gradient.measure(dy, /*is_stream=*/true);
  ConstScaled local_dy = dy, dy_columns;
  if (!gathers || !trained || gradient.can_transpose())
    std::tie(local_dy, dy_columns) = gradient.rows_and_columns(dy, trained && !gathers);
  const ConstScaled all_dy =
      all_gather_rows(pass, local_dy, [&](Partition tokens, const ConstScaled& rows) {
        const Arena::Scope of_cast(pass.scratch);
        op::MatMul matmul = product(gradient.rows(rows), false, weight, false, dx.part(tokens));
        matmul.accumulate = adapters_.project_down_backward(pass, tokens, d_low, dx.part(tokens));
        fuse(next, tokens, matmul.activation_backward);
        pass.run(matmul);
      });
  if (next) pass.run(*next);

  adapters_.add_gradients(pass, x, s.low, dy, d_low);
  if (!trained) return;
  if (gathers) dy_columns = gradient.columns(all_dy);
  add_gradients(pass, input_quantizer(pass, s).columns(x), dy_columns, dy);
}

std::optional<op::Quantize> RowLinear::fuse_cast(const Pass& pass, const Saved& s,
                                                 const op::Activation& makes_x) const {
  return adapters_ ? std::nullopt : input_quantizer(pass, s).fused_with(makes_x);
}

}  // namespace megalith
