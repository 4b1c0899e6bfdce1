#include "model/experts/grouped_linear.h"

namespace megalith {

using GroupedForm = op::GroupedMatMul::Form;

GroupedLinear::GroupedLinear(const LayerContext& context, const LinearShape& shape, int64_t experts,
                             int64_t layer)
    : model_(context.model),
      layer_(layer),
      adds_bias_(shape.bias &&
                 (shape.shard_dim == ShardDim::kRows || context.table.place().tensor.index == 0)) {
  const std::string name = context.prefix + shape.name;
  const bool by_outputs = shape.shard_dim == ShardDim::kRows;
  // What the tensor ranks do not divide gets a partial gradient from each.
  const auto add = [&](std::string_view ending, bool is_divided, ParamSpec param) {
    param.name = name + std::string(ending);
    param.experts = experts;
    param.shard_dim = is_divided ? shape.shard_dim : ShardDim::kNone;
    if (is_divided && by_outputs) param.sections = sections_of(shape);
    param.reduction = summed_over_tensor_ranks(!is_divided);
    return context.table.add(param);
  };
  const int64_t rows = experts * shape.out(), rank = model_.lora.rank;
  weight_ = add(
      ".weight", true,
      {.shape = {rows, shape.in}, .init_std = by_outputs ? context.input_std : context.output_std});
  if (shape.bias) bias_ = add(".bias", by_outputs, {.shape = rows});
  if (!model_.lora.sites.contains(name)) return;
  lora_a_ = add(kLoraA, !by_outputs,
                {.shape = {experts * rank, shape.in}, .bound = 1 / std::sqrt(float(shape.in))});
  lora_b_ = add(kLoraB, by_outputs, {.shape = {rows, rank}});
}

const Fp8Settings* GroupedLinear::fp8(const Pass& pass) const {
  return pass.fp8 && pass.fp8->covers(layer_, model_.layers()) ? &*pass.fp8 : nullptr;
}

void GroupedLinear::multiply(const Pass& pass, op::GroupedMatMul matmul, bool is_adapter) const {
  const Arena::Scope scope(pass.scratch);
  matmul.recurs = pass.batch.cache == nullptr;
  const Fp8Settings* settings = is_adapter ? nullptr : fp8(pass);
  if (settings && (settings->weight_gradients || matmul.form != GroupedForm::kWeightGradient)) {
    matmul.fp8 = {matmul.form == GroupedForm::kOutput ? DType::kE4M3 : settings->gradient_type,
                  settings->by_blocks()};
    matmul.fp8->casts = pass.scratch.take(DType::kU8, matmul.cast_bytes());
  }
  pass.run(matmul);
}

ConstTensor GroupedLinear::to_low_rank(const Pass& pass, const op::SortByExpert& order,
                                       ConstTensor rows, bool is_gradient) const {
  const Tensor low = pass.scratch.take(pass.type, {rows.rows(), model_.lora.rank});
  multiply(pass,
           {.order = order,
            .form = is_gradient ? GroupedForm::kInputGradient : GroupedForm::kOutput,
            .a = rows,
            .b = pass.params.weight(is_gradient ? lora_b_ : lora_a_),
            .c = low,
            .scale = float(model_.lora.scale())},
           /*is_adapter=*/true);
  return low;
}

// As in Adapters, the adapter's small term is written first, so that no rounding loses it.
void GroupedLinear::forward(const Pass& pass, const op::SortByExpert& order, ConstTensor x,
                            Tensor y, ConstTensor weights) const {
  const Arena::Scope scope(pass.scratch);
  if (lora_a_)
    multiply(pass,
             {order, GroupedForm::kOutput, to_low_rank(pass, order, x, false),
              pass.params.weight(lora_b_), y},
             /*is_adapter=*/true);
  multiply(pass, {order, GroupedForm::kOutput, x, pass.params.weight(weight_), y, bool(lora_a_)});
  if (adds_bias_) pass.run(op::ExpertBias{order, y, pass.params.weight(bias_), weights});
}

void GroupedLinear::bias_backward(const Pass& pass, const op::SortByExpert& order, Tensor dy,
                                  ConstTensor weights, Tensor d_weights) const {
  if (adds_bias_)
    pass.run(op::ExpertBiasBackward{
        {order, dy, pass.params.weight(bias_), weights}, pass.params.gradient(bias_), d_weights});
}

void GroupedLinear::input_gradient(const Pass& pass, const op::SortByExpert& order, ConstTensor dy,
                                   Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  if (lora_a_)
    multiply(pass,
             {order, GroupedForm::kInputGradient, to_low_rank(pass, order, dy, true),
              pass.params.weight(lora_a_), dx},
             /*is_adapter=*/true);
  multiply(pass, {order, GroupedForm::kInputGradient, dy, pass.params.weight(weight_), dx,
                  bool(lora_a_)});
}

void GroupedLinear::add_gradients(const Pass& pass, const op::SortByExpert& order, ConstTensor x,
                                  ConstTensor dy) const {
  const Arena::Scope scope(pass.scratch);
  const auto add = [&](Param param, ConstTensor d_outputs, ConstTensor inputs) {
    multiply(pass,
             {order, GroupedForm::kWeightGradient, d_outputs, inputs, pass.params.gradient(param)},
             param != weight_);
  };
  if (!lora_a_) return add(weight_, dy, x);
  add(lora_b_, dy, to_low_rank(pass, order, x, false));
  add(lora_a_, to_low_rank(pass, order, dy, true), x);
}

}  // namespace megalith
