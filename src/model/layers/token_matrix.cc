#include "model/layers/token_matrix.h"

namespace megalith {
namespace {

// Matmuls run fastest on aligned sizes. The padding rows are masked, and never saved or counted.
constexpr int64_t kVocabMultiple = 64;

}  // namespace

TokenMatrix::TokenMatrix(const LayerContext& context, const std::string& name, int64_t width,
                         std::span<const int32_t> trainable)
    : matrix_(context.table.add({.name = name + ".weight",
                                 .shape = {context.model.vocab, width},
                                 .shard_dim = ShardDim::kRows,
                                 .row_multiple = kVocabMultiple,
                                 .init_std = context.input_std,
                                 .is_vocabulary = true})),
      ids_(Span{0, context.model.vocab}.part(context.table.place().tensor)),
      columns_(context.table.stored_shape(matrix_).rows()),
      padding_token_(context.model.padding_token.value_or(-1)) {
  if (trainable.empty()) return;
  // These rows get no weight decay, which would pull them from the base model's values to zero.
  rows_ = context.table.add({.name = name + std::string(kTrainableRows),
                             .shape = {std::ssize(trainable), width},
                             .reduction = ReductionGroup::kDataAndTensor,
                             .init_std = context.input_std,
                             .no_weight_decay = true,
                             .is_vocabulary = true});
  for (int64_t row = 0; row < std::ssize(trainable); ++row) {
    const int32_t id = trainable[row];
    if (id < ids_.first || id >= ids_.end) continue;
    if (runs_.empty() || runs_.back().ids.end != id || trainable[row - 1] != id - 1)
      runs_.push_back({{id, id}, row});
    ++runs_.back().ids.end;
  }
  std::ranges::sort(runs_, {}, [](const Run& run) { return run.ids.first; });
}

TokenMatrix TokenMatrix::tied_copy(ParamTable& table) const {
  table.tie(matrix_);
  return *this;
}

bool TokenMatrix::is_trained(const Pass& pass) const {
  return pass.params.gradient(matrix_) || pass.params.gradient(rows_);
}

// Each range of ids adds the rows of the tokens that fall in it, and zero for other tokens.
void TokenMatrix::look_up(const Pass& pass, ConstTensor tokens, Tensor out) const {
  const ConstTensor matrix = pass.params.weight(matrix_), rows = pass.params.weight(rows_);
  int64_t next = ids_.first;
  const auto take = [&](ConstTensor table) {
    pass.run(op::Embedding{table, tokens, out, /*accumulate=*/next > ids_.first, next});
    next += table.rows();
  };
  for (const Run& run : runs_) {
    if (next < run.ids.first) take(part(matrix, {next, run.ids.first}));
    take(run.of(rows));
  }
  if (next < ids_.end) take(part(matrix, {next, ids_.end}));
}

void TokenMatrix::look_up_backward(const Pass& pass, ConstTensor tokens, ConstTensor d_out) const {
  const auto add = [&](Tensor d_table, Span ids) {
    for (const Span side : {Span{0, padding_token_}, Span{padding_token_ + 1, ids.end}}) {
      const Span some = ids.within(side);
      if (some.empty()) continue;
      pass.run(op::ScatterAdd{d_out, tokens, d_table.slice(some.first - ids.first, some.size()),
                              some.first});
    }
  };
  if (const Tensor d_matrix = pass.params.gradient(matrix_)) add(d_matrix, ids_);
  for (const Run& run : runs_) add(run.of(pass.params.gradient(rows_)), run.ids);
}

void TokenMatrix::project(const Pass& pass, ConstTensor x, Tensor logits) const {
  pass.run(op::MatMul{.a = x, .b = pass.params.weight(matrix_), .c = logits, .transpose_b = true});
  for (const Run& run : runs_) {
    pass.run(op::MatMul{.a = x,
                        .b = run.of(pass.params.weight(rows_)),
                        .c = {logits, run.ids.first - ids_.first, run.ids.size()},
                        .transpose_b = true});
  }
}

void TokenMatrix::project_backward(const Pass& pass, ConstTensor x, ConstTensor d_logits,
                                   Tensor dx) const {
  const auto columns_of = [&](const Run& run) {
    return ConstSubmatrix{d_logits, run.ids.first - ids_.first, run.ids.size()};
  };
  if (const Tensor d_matrix = pass.params.gradient(matrix_)) {
    pass.run(
        op::MatMul{.a = d_logits, .b = x, .c = d_matrix, .transpose_a = true, .accumulate = true});
  }
  for (const Run& run : runs_) {
    pass.run(op::MatMul{.a = columns_of(run),
                        .b = x,
                        .c = run.of(pass.params.gradient(rows_)),
                        .transpose_a = true,
                        .accumulate = true});
  }
  // The frozen matrix stays one aligned matmul, and the terms of its replaced rows are subtracted.
  bool adds = false;
  for (const Run& run : runs_) {
    pass.run(op::MatMul{.a = columns_of(run),
                        .b = run.of(pass.params.weight(rows_)),
                        .c = dx,
                        .accumulate = std::exchange(adds, true)});
    pass.run(op::MatMul{.a = columns_of(run),
                        .b = part(pass.params.weight(matrix_), run.ids),
                        .c = dx,
                        .accumulate = true,
                        .scale = -1});
  }
  pass.run(
      op::MatMul{.a = d_logits, .b = pass.params.weight(matrix_), .c = dx, .accumulate = adds});
}

}  // namespace megalith
