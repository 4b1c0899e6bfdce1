#include "backend/cuda/layouts.h"

namespace megalith::cuda {
namespace {

void* column_of(ConstTensor tensor, int64_t column) {
  return reinterpret_cast<void*>(tensor.address() + column * size_of(tensor.type()));
}

// Where the queries, the keys and the values begin.
std::array<void*, 3> parts_of(ConstTensor qkv, Heads heads) {
  return {column_of(qkv, 0), column_of(qkv, heads.query_width()),
          column_of(qkv, heads.query_width() + heads.kv_width())};
}

}  // namespace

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
