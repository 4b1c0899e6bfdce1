// Attention through cuDNN: the small kernels that tell it about packed documents.
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

__device__ int64_t& int64_at(Tensor integers, int64_t index = 0) {
  return reinterpret_cast<int64_t*>(integers.address())[index];
}

// cuDNN draws its own dropout, from a seed that follows from ours.
__global__ void write_seed(const Dropout dropout, int64_t first_token, Tensor seed, Tensor offset) {
  const auto words =
      draw(key_of(dropout), dropout.first_head, dropout.first_token + first_token, ~0U);
  int64_at(seed) = int64_t{words[0]} << 31 | words[1] >> 1;
  int64_at(offset) = 0;
}

// bias: [tokens, at least length]. A masked entry is finite, and small enough to be scaled and
// subtracted from itself without error, since a query's first tiles of keys may be wholly masked.
template <typename Row>
__global__ void write_mask(ConstTensor first_key, Tensor bias, Tensor lengths, int64_t length) {
  const float hidden = bias.type() == DType::kF16 ? -65504.0F : -0x1p20F;
  if (global_thread() < lengths.size()) set_id_at(lengths, global_thread(), length);
  const ThreadPart p = thread_part(bias.columns());
  if (p.row >= bias.rows()) return;
  const int64_t first = id_at(first_key, p.row) - p.part.at;
  Row(bias, p.row).set(p.part, eight([&](int i) { return i < first ? hidden : 0.0F; }));
}

// The neighbouring documents that one call takes.
struct Documents {
  int64_t first_token = 0;
  int count = 0;
  int32_t starts[kMaxSequences + 1] = {};  // Counted from first_token. The last is their end.

  // Those past the count are empty.
  constexpr int64_t start(int64_t d) const { return starts[d < count ? d : count]; }
  constexpr int64_t length(int64_t d) const { return start(d + 1) - start(d); }
  constexpr int64_t tokens() const { return starts[count]; }
};

Documents documents_from(int64_t first_token, int64_t most, const AttentionMask& attention_mask) {
  const std::span<const int32_t> first_key = attention_mask.host_first_key.host<int32_t>();
  Documents documents{first_token};
  for (int64_t t = first_token + 1; t <= std::ssize(first_key) && documents.count < most; ++t) {
    const bool ends =
        t == std::ssize(first_key) || first_key[t] == t % attention_mask.sequence_length;
    MEGALITH_CHECK(ends || first_key[t] == first_key[t - 1]);
    if (ends) documents.starts[++documents.count] = int32_t(t - first_token);
  }
  return documents;
}

// The last two may be absent.
struct RaggedIndex {
  Tensor lengths, qkv_offsets, out_offsets, d_key_offsets, log_sum_offsets;
};

// One thread for each sequence of the graph, and one for the end.
__global__ void write_index(const Documents documents, Heads heads, RaggedIndex index) {
  const int64_t d = global_thread(), start = documents.start(d);
  if (d < index.lengths.size()) set_id_at(index.lengths, d, documents.length(d));
  int64_at(index.qkv_offsets, d) = start * heads.qkv_width();
  int64_at(index.out_offsets, d) = start * heads.query_width();
  if (index.d_key_offsets) int64_at(index.d_key_offsets, d) = start * heads.kv_width();
  if (index.log_sum_offsets) int64_at(index.log_sum_offsets, d) = start * heads.query;
}

// cuDNN's log-sum-exps are [tokens, heads] if they are ragged, and else [documents, heads, length].
// One thread for each head of each position in each document.
__global__ void move_log_sums(const Documents documents, const op::Attention op, Tensor theirs,
                              bool ragged, bool to_theirs) {
  const int64_t length = op.attention_mask.sequence_length, heads = op.heads.query;
  const int64_t i = global_thread() % length, h = global_thread() / length % heads;
  const int64_t d = global_thread() / length / heads;
  if (i >= documents.length(d)) {
    if (to_theirs && !ragged && global_thread() < theirs.size())
      float_at(theirs, global_thread()) = 0;
    return;
  }
  const int64_t t = documents.start(d) + i, row = documents.first_token + t;
  float& our = float_at(op.log_sums, (row / length * heads + h) * length + row % length);
  float& their = float_at(theirs, ragged ? t * heads + h : global_thread());
  to_theirs ? their = our : our = their;
}

template <typename Row>
__global__ void join_gradients(ConstTensor d_queries, ConstTensor d_keys, ConstTensor d_values,
                               Tensor d_qkv) {
  const ThreadPart p = thread_part(d_qkv.columns());
  if (p.row >= d_qkv.rows()) return;
  const int64_t key = p.part.at - d_queries.columns(), value = key - d_keys.columns();
  const Row from = key < 0     ? Row(d_queries, p.row) + p.part.at
                   : value < 0 ? Row(d_keys, p.row) + key
                               : Row(d_values, p.row) + value;
  Row(d_qkv, p.row).set(p.part, from[{0, p.part.count}]);
}

class FusedAttention {
 public:
  FusedAttention(const op::AttentionBackward& op, Route route, SdpaLibrary& cudnn, Arena& arena,
                 Stream& stream)
      : back_(op),
        op_(op.forward),
        cudnn_(cudnn),
        stream_(stream),
        sdpa_(describe_sdpa(op, route.form.value(), route.pass, cudnn.gpu(), arena)),
        workspace_(arena.take(DType::kU8, cudnn.plan(sdpa_.graph).workspace_bytes)) {}

  void clear_value_padding() {
    if (sdpa_.graph.pass == SdpaPass::kForward) return execute(op::Fill{op_.out}, stream_);
    execute(op::Fill{sdpa_.graph.has(kDKOffsets) ? data(kDV) : back_.d_qkv}, stream_);
  }

  void run_rows() {
    if (const Tensor bias = data(kBias)) {
      with_rows(bias.type(), /*is_aligned=*/true, [&]<typename Row>() {
        launch(stream_, write_mask<Row>, grid_for_parts(bias.rows(), bias.columns()),
               op_.attention_mask.first_key, bias, data(kKeyLengths),
               op_.attention_mask.sequence_length);
      });
    }
    call(sdpa_, 0);
  }

  void run_documents() {
    const int64_t sequences = data(kKeyLengths).size();
    for (int64_t first = 0; first < op_.qkv.rows();) {
      const Documents documents = documents_from(first, sequences, op_.attention_mask);
      run(documents, sequences);
      first += documents.tokens();
    }
  }

 private:
  Tensor data(SdpaOperand operand) const {
    return sdpa_.graph.has(operand) ? sdpa_.data.at(operand) : Tensor();
  }

  void call(const Sdpa& sdpa, int64_t first_token) {
    if (op_.dropout) {
      launch(stream_, write_seed, {.blocks = 1, .threads = 1}, op_.dropout, first_token,
             data(kSeed), data(kSeedOffset));
    }
    cudnn_.run(sdpa, workspace_, stream_);
  }

  // cuDNN sees these documents' rows as if there were no others.
  void run(const Documents& documents, int64_t sequences) {
    const bool backward = sdpa_.graph.pass != SdpaPass::kForward;
    const auto own = [&](Tensor rows) {
      return rows.slice(documents.first_token, documents.tokens());
    };
    Sdpa part = sdpa_;
    for (const SdpaOperand operand : {kQ, kK, kV, kOut, kDOut}) {
      if (part.graph.has(operand)) part.data[operand] = own(data(operand));
    }
    const auto move_stats = [&] {
      const int64_t threads = sequences * op_.heads.query * op_.attention_mask.sequence_length;
      launch(stream_, move_log_sums, {ceil_div(threads, kBlock)}, documents, op_, data(kLogSums),
             sdpa_.graph.has(kLogSumOffsets), backward);
    };

    launch(stream_, write_index, {.blocks = 1, .threads = int(sequences) + 1}, documents, op_.heads,
           RaggedIndex{data(kKeyLengths), data(kQkvOffsets), data(kOutOffsets), data(kDKOffsets),
                       data(kLogSumOffsets)});
    if (backward) move_stats();
    call(part, documents.first_token);
    if (!backward) return move_stats();
    const Tensor d_qkv = own(back_.d_qkv);
    with_rows(d_qkv.type(), /*is_aligned=*/true, [&]<typename Row>() {
      launch(stream_, join_gradients<Row>, grid_for_parts(d_qkv.rows(), d_qkv.columns()),
             ConstTensor(data(kDQ)), ConstTensor(data(kDK)), ConstTensor(data(kDV)), d_qkv);
    });
  }

  const op::AttentionBackward& back_;
  const op::Attention& op_;
  SdpaLibrary& cudnn_;
  Stream& stream_;
  const Sdpa sdpa_;
  const Tensor workspace_;
};

}  // namespace

void attend_fused(const op::AttentionBackward& op, Route route, SdpaLibrary& cudnn, Arena& arena,
                  Stream& stream) {
  if (stream.preparing) return;
  FusedAttention attention(op, route, cudnn, arena, stream);
  if (skips_value_padding(op.forward)) attention.clear_value_padding();
  route.form == SdpaForm::kRagged ? attention.run_documents() : attention.run_rows();
}

}  // namespace megalith::cuda
