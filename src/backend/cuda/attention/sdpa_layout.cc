#include "backend/cuda/attention/sdpa_layout.h"

namespace megalith::cuda {
namespace {

using enum DType;

class Describer {
 public:
  Describer(SdpaGraph graph, int64_t sequences, Arena& arena)
      : sdpa{std::move(graph)}, sequences_(sequences), arena_(arena) {}

  void add(SdpaOperand operand, const Strided& layout, ConstTensor data) {
    sdpa.graph.operands[operand] = layout;
    sdpa.data[operand] = {data.address(), data.type(), data.shape(), Memory::kDevice};
  }

  // Some heads of each row of `rows`, from the given column on.
  void add_heads(SdpaOperand operand, ConstTensor rows, int64_t column, int64_t heads,
                 int64_t length, int64_t size, std::optional<SdpaOperand> offsets = {}) {
    const int64_t width = rows.columns();
    add(operand, {{sequences_, heads, length, size}, {length * width, size, width, 1}, offsets},
        {rows.address() + column * size_of(rows.type()), rows.type(), rows.shape(), rows.memory()});
    if (offsets && !sdpa.graph.has(*offsets)) add_int64s(*offsets, sequences_ + 1);
  }

  // [sequences, heads, rows, columns], with no gaps.
  void add_dense(SdpaOperand operand, int64_t heads, int64_t rows, int64_t columns,
                 ConstTensor data) {
    const int64_t matrix = rows * columns;
    add(operand, {{sequences_, heads, rows, columns}, {heads * matrix, matrix, columns, 1}}, data);
  }

  void add_int64s(SdpaOperand operand, int64_t count) {
    add(operand, {{count, 1, 1, 1}, {1, 1, 1, 1}}, arena_.take(kU8, 8 * count));
  }

  Sdpa sdpa;

 private:
  int64_t sequences_;
  Arena& arena_;
};

float scale_for(Heads heads) { return 1 / std::sqrt(float(heads.size)); }

// Some backward passes take a whole row's workspace for every sequence, so those get few. With
// dropout, the forward pass must number its sequences as the backward pass does.
int64_t ragged_sequences(const op::Attention& op, SdpaPass pass, GpuProperties gpu) {
  const bool takes_whole_rows = !gpu.has_own_kernels() || op.heads.size % 16 != 0;
  const int64_t in_a_row = takes_whole_rows && (pass != SdpaPass::kForward || op.dropout) ? 4 : 16;
  return std::min<int64_t>(in_a_row * op.qkv.rows() / op.attention_mask.sequence_length,
                           kMaxSequences);
}

}  // namespace

Sdpa describe_sdpa(const op::AttentionBackward& back, SdpaForm form, SdpaPass pass,
                   GpuProperties gpu, Arena& arena) {
  const op::Attention& op = back.forward;
  const Heads heads = op.heads;
  const DType type = op.qkv.type();
  const bool ragged = form == SdpaForm::kRagged;
  const int64_t tokens = op.qkv.rows(), length = op.attention_mask.sequence_length;
  const int64_t sequences = ragged ? ragged_sequences(op, pass, gpu) : tokens / length;
  Describer d({.pass = pass,
               .type = type,
               .scale = scale_for(heads),
               .window = op.attention_mask.window < length ? op.attention_mask.window : 0,
               .dropout = op.dropout.p,
               .ragged_tokens = ragged ? round_up(tokens, 128) : 0},
              sequences, arena);
  const auto add = [&](SdpaOperand operand, ConstTensor rows, int64_t column, int64_t count,
                       SdpaOperand offsets) {
    d.add_heads(operand, rows, column, count, length, heads.size,
                ragged ? std::optional(offsets) : std::nullopt);
    const bool holds_values =
        operand == kV || operand == kDV || operand == kOut || operand == kDOut;
    if (holds_values && skips_value_padding(op))
      d.sdpa.graph.operands[operand].sizes[3] = op.value_size;
  };
  const auto add_fused = [&](SdpaOperand q, SdpaOperand k, SdpaOperand v, ConstTensor qkv) {
    add(q, qkv, 0, heads.query, kQkvOffsets);
    add(k, qkv, heads.query_width(), heads.kv, kQkvOffsets);
    add(v, qkv, heads.query_width() + heads.kv_width(), heads.kv, kQkvOffsets);
  };

  add_fused(kQ, kK, kV, op.qkv);
  add(kOut, op.out, 0, heads.query, kOutOffsets);
  if (!ragged) {
    d.add_dense(kLogSums, heads.query, length, 1, op.log_sums);
  } else if (gpu.has_own_kernels()) {
    d.add_heads(kLogSums, arena.take(kF32, {tokens, heads.query}), 0, heads.query, length, 1,
                kLogSumOffsets);
  } else {
    d.add_dense(kLogSums, heads.query, length, 1,
                arena.take(kF32, sequences * heads.query * length));
  }

  if (pass != SdpaPass::kForward) add(kDOut, back.d_out, 0, heads.query, kOutOffsets);
  if (pass != SdpaPass::kForward && !ragged) add_fused(kDQ, kDK, kDV, back.d_qkv);
  if (pass != SdpaPass::kForward && ragged) {
    // cuDNN's accumulators take their strides from these. In fused rows they would be four times
    // as large for Llama's heads.
    add(kDQ, arena.take_like(op.out), 0, heads.query, kOutOffsets);
    for (const SdpaOperand operand : {kDK, kDV})
      add(operand, arena.take(type, {tokens, heads.kv_width()}), 0, heads.kv, kDKOffsets);
  }

  const bool masked = form == SdpaForm::kMasked;
  if (masked) {
    const int64_t row = round_up(length, 8);  // cuDNN assumes that rows start on 16 bytes.
    d.add(kBias, {{sequences, 1, length, length}, {length * row, length * row, row, 1}},
          arena.take(type, {tokens, row}));
  }
  // With a bias, cuDNN's backward pass can give NaN in a last tile of keys that is not full, unless
  // it is also given the lengths.
  if (ragged || (masked && length % 128 != 0)) {
    const Tensor lengths = arena.take(kI32, sequences);
    for (const SdpaOperand operand : {kQueryLengths, kKeyLengths})
      d.add_dense(operand, 1, 1, 1, lengths);
  }
  if (op.dropout) {
    for (const SdpaOperand operand : {kSeed, kSeedOffset}) d.add_int64s(operand, 1);
  }
  return std::move(d.sdpa);
}

Sdpa describe_sdpa(const op::CachedAttention& op, Chunks chunks, Arena& arena) {
  constexpr int64_t kPage = PagedCache::kPage;
  const PagedCache& cache = op.cache;
  const int64_t size = op.heads.size, group = op.heads.group(), longest = cache.max_pages * kPage;
  const bool prompts = chunks == Chunks::kOfPrompts;
  const int64_t window = op.window < longest ? op.window : 0;
  // A window needs the causal mask, with which cuDNN's kernels for a single query have been known
  // to be wrong for grouped heads. Room for a second query keeps those kernels away.
  const int64_t queries = prompts ? std::min<int64_t>(128, longest) : window > 0 ? 2 : 1;
  const int64_t slots = cache.table.rows() / cache.max_pages;
  const int64_t sequences = op.heads.kv * (prompts ? 8 : std::min<int64_t>(slots, kMaxSequences));
  Describer d({.pass = SdpaPass::kForward,
               .type = op.qkv.type(),
               .scale = scale_for(op.heads),
               .window = window},
              sequences, arena);

  for (const SdpaOperand operand : {kQ, kOut}) {
    const Tensor rows = arena.take(op.qkv.type(), {sequences * queries, group * size});
    d.add_heads(operand, rows, 0, group, queries, size);
  }
  const Strided pages{{cache.pool.rows() / (2 * kPage), 1, kPage, size},
                      {2 * kPage * size, kPage * size, size, 1}};
  d.add(kK, pages, cache.pool);
  d.add(kV, pages, cache.pool.slice(kPage, cache.pool.rows() - kPage));
  const Tensor table = arena.take(kI32, {sequences, cache.max_pages});
  for (const SdpaOperand operand : {kKeyPages, kValuePages})
    d.add_dense(operand, 1, cache.max_pages, 1, table);
  for (const SdpaOperand operand : {kQueryLengths, kKeyLengths})
    d.add_dense(operand, 1, 1, 1, arena.take(kI32, sequences));
  return std::move(d.sdpa);
}

}  // namespace megalith::cuda
