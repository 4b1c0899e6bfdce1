#include "backend/cuda/layouts.h"

#include <bit>

namespace megalith::cuda {
namespace {

uint32_t alignment_of(const void* start) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(start) | 256);
}

void* column_of(ConstTensor tensor, int64_t column) {
  return reinterpret_cast<void*>(tensor.address() + column * size_of(tensor.type()));
}

// A row-major [r, c] is the same bytes as a column-major c x r, its transpose.
ColumnMajor column_major(ConstTensor tensor, int64_t first, int64_t columns, bool transposed) {
  return {tensor.type(),    columns,    tensor.rows(),
          tensor.columns(), transposed, alignment_of(column_of(tensor, first))};
}

// Where the queries, the keys and the values begin.
std::array<void*, 3> parts_of(ConstTensor qkv, Heads heads) {
  return {column_of(qkv, 0), column_of(qkv, heads.query_width()),
          column_of(qkv, heads.query_width() + heads.kv_width())};
}

}  // namespace

// c = a·b is cᵀ = bᵀ·aᵀ, so the operands change places and keep their own transposes.
Gemm describe_gemm(const op::MatMul& op) {
  const int64_t a_columns = op.transpose_a ? op.c.rows() : op.depth();
  return {.layout = {.a = column_major(op.b, 0, op.b.columns(), op.transpose_b),
                     .b = column_major(op.a, op.a_column, a_columns, op.transpose_a),
                     .d = column_major(op.c, op.c_column, op.width(), false),
                     .beta = op.accumulate ? 1.0F : 0.0F,
                     .bias_alignment = op.bias ? alignment_of(op.bias.data<void>()) : 0},
          .a = op.b.data<void>(),
          .b = column_of(op.a, op.a_column),
          .bias = op.bias.data<void>(),
          .d = column_of(op.c, op.c_column)};
}

Sdpa describe_sdpa(const op::Attention& op) {
  const Heads heads = op.heads;
  const int64_t length = op.visibility.sequence_length, sequences = op.qkv.rows() / length;
  const auto in_rows_of = [&](int64_t width, int64_t count) {
    return StridedHeads{{sequences, count, length, heads.size},
                        {length * width, heads.size, width, 1}};
  };
  const auto [queries, keys, values] = parts_of(op.qkv, heads);
  const auto words = draw(op.dropout.key, op.dropout.first_head, op.dropout.first_token, ~0U);
  return {.layout = {.type = op.qkv.type(),
                     .queries = in_rows_of(heads.qkv_width(), heads.query),
                     .keys = in_rows_of(heads.qkv_width(), heads.kv),
                     .out = in_rows_of(heads.query_width(), heads.query),
                     .log_sums = {{sequences, heads.query, length, 1},
                                  {heads.query * length, length, 1, 1}},
                     .scale = 1 / std::sqrt(float(heads.size)),
                     .window = op.visibility.window < length ? op.visibility.window : 0,
                     .dropout = op.dropout.rate},
          .queries = queries,
          .keys = keys,
          .values = values,
          .out = op.out.data<void>(),
          .log_sums = op.log_sums.data<void>(),
          .seed = int64_t{words[0]} << 31 | words[1] >> 1};
}

Sdpa describe_sdpa(const op::AttentionBackward& op) {
  Sdpa sdpa = describe_sdpa(op.forward);
  const auto [d_queries, d_keys, d_values] = parts_of(op.d_qkv, op.forward.heads);
  sdpa.d_queries = d_queries;
  sdpa.d_keys = d_keys;
  sdpa.d_values = d_values;
  sdpa.d_out = const_cast<void*>(op.d_out.data<void>());
  return sdpa;
}

}  // namespace megalith::cuda
