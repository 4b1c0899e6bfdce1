// Attention for all that cuDNN does not take. It is exact and repeatable, holds no matrix of
// scores, and uses no tensor cores.
//
// A warp owns one head of one token. It meets the other tokens 32 at a time: each lane scores one
// of them, and then the lanes share out the channels to add up the 32 weighted rows.
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

constexpr int kLargestHead = 256;
constexpr int kLaneChannels = kLargestHead / kWarp;

// One head of a sequence's tokens.
template <typename Row>
struct HeadRows {
  Row first;
  int64_t stride;

  __device__ Row operator[](int64_t token) const { return first + token * stride; }
};

// The keys or the values that one head of a token sees: a cache's up to its place, then its own.
template <typename Row>
struct CachedRows {
  const PagedCache& cache;
  int64_t slot, head, place;
  int64_t below;  // 0 for keys, and kPage for values.
  Row own;

  __device__ Row stored(int64_t entry) const {
    const int32_t page = id_at(cache.table, cache.cell(slot, head, entry));
    return Row(cache.pool, PagedCache::key_row(page, entry) + below);
  }
  __device__ Row operator[](int64_t entry) const { return entry == place ? own : stored(entry); }
};

template <typename Row>
__device__ float dot(Row a, Row b, int64_t size) {
  float sum = 0;
  for (const Part p : Parts{size}) sum += sum_of(a[p] * b[p]);
  return sum;
}

// A head's worth of sums, spread over a warp: a lane has the channels lane, lane + 32…
struct Sums {
  float values[kLaneChannels] = {};

  // += the rows first to first + count - 1, each times the weight that its lane holds.
  template <typename Rows>
  __device__ void add(Rows rows, int64_t first, int count, float weight, int64_t size) {
    __shared__ float weights[kBlockWarps][kWarp];
    __syncwarp();  // The last call may still be reading.
    weights[warp_in_block()][lane()] = weight;
    __syncwarp();
    for (int j = 0; j < count; ++j) {
      const auto row = rows[first + j];
      for (int i = 0; i < kLaneChannels; ++i) {
        const int channel = i * kWarp + lane();
        if (channel < size) values[i] += weights[warp_in_block()][j] * row.at(channel);
      }
    }
  }

  template <typename Row>
  __device__ void write(Row to, float factor, int64_t size) const {
    for (int i = 0; i < kLaneChannels; ++i) {
      if (i * kWarp + lane() < size) to.set_at(i * kWarp + lane(), values[i] * factor);
    }
  }
};

__device__ int up_to_a_warp(int64_t count) { return count < kWarp ? int(count) : kWarp; }

// out = Σ kept(s)·softmax(query·keys)[s]·values[s] over s from `first` to `last`. Returns the
// log-sum-exp.
template <typename Row, typename Rows, typename Kept>
__device__ float attend(Row query, Rows keys, Rows values, int64_t first, int64_t last,
                        int64_t size, const Kept& kept, Row out) {
  const float scale = 1 / sqrtf(float(size));
  Sums sums;
  float largest = -1e30F, total = 0;
  for (; first <= last; first += kWarp) {
    const int64_t s = first + lane();
    const float score = s <= last ? scale * dot(query, keys[s], size) : -INFINITY;
    const float before = largest;
    largest = fmaxf(largest, warp_max(score));
    const float fade = expf(before - largest), odds = expf(score - largest);
    total = total * fade + odds;
    for (float& value : sums.values) value *= fade;
    sums.add(values, first, up_to_a_warp(last - first + 1), odds * kept(s), size);
  }
  total = warp_sum(total);
  sums.write(out, 1 / total, size);
  return largest + logf(total);
}

// One query head of one sequence, within an op::Attention.
template <typename Row>
struct Head {
  const op::Attention& op;
  int64_t sequence, head;

  __device__ int64_t length() const { return op.visibility.sequence_length; }
  __device__ int64_t start() const { return sequence * length(); }
  __device__ int64_t stats_at(int64_t t) const {
    return (sequence * op.heads.query + head) * length() + t;
  }

  __device__ HeadRows<Row> column(ConstTensor tensor, int64_t index) const {
    return {Row(tensor, start()) + index * op.heads.size, tensor.columns()};
  }
  __device__ HeadRows<Row> own(ConstTensor tensor) const { return column(tensor, head); }
  __device__ HeadRows<Row> keys(ConstTensor qkv) const {
    return column(qkv, op.heads.query + head / op.heads.group());
  }
  __device__ HeadRows<Row> values(ConstTensor qkv) const {
    return column(qkv, op.heads.query + op.heads.kv + head / op.heads.group());
  }

  __device__ int64_t first_key(int64_t t) const {
    const int64_t given = op.visibility.first_key ? id_at(op.visibility.first_key, start() + t) : 0;
    const int64_t windowed = window_start(t, op.visibility.window);
    return given > windowed ? given : windowed;
  }

  __device__ float kept(int64_t t, int64_t s) const {
    if (!op.dropout) return 1;
    const Eight factors =
        dropout_factors(op.dropout, start() + t, s / 8, op.dropout.first_head + head);
    return sum_of(eight([&](int i) { return i == s % 8 ? factors[i] : 0.0F; }));
  }
};

// The grid has a warp for each element of log_sums.
template <typename Row>
__global__ void attention(const op::Attention op) {
  const int64_t length = op.visibility.sequence_length, t = global_warp() % length;
  if (global_warp() >= op.log_sums.size()) return;
  const Head<Row> h{op, global_warp() / length / op.heads.query,
                    global_warp() / length % op.heads.query};
  const float log_sum = attend(
      h.own(op.qkv)[t], h.keys(op.qkv), h.values(op.qkv), h.first_key(t), t, op.heads.size,
      [&](int64_t s) { return h.kept(t, s); }, h.own(op.out)[t]);
  if (lane() == 0) float_at(op.log_sums, global_warp()) = log_sum;
}

// For query t and key s: the probability that dropout kept, and the score's gradient.
struct Pair {
  float probability = 0, d_score = 0;
};

template <typename Row>
__device__ Pair differentiate(const Head<Row>& h, ConstTensor d_out, int64_t t, int64_t s,
                              float mean) {
  const op::Attention& op = h.op;
  const float scale = 1 / sqrtf(float(op.heads.size)), kept = h.kept(t, s);
  const float score = scale * dot(h.own(op.qkv)[t], h.keys(op.qkv)[s], op.heads.size);
  const float p = expf(score - float_at(op.log_sums, h.stats_at(t)));
  const float d_p = kept * dot(h.own(d_out)[t], h.values(op.qkv)[s], op.heads.size);
  return {p * kept, p * (d_p - mean) * scale};
}

// Also leaves each query's d_out·out in `means`, for the next kernel.
template <typename Row>
__global__ void query_gradients(const op::AttentionBackward back, float* means) {
  const op::Attention& op = back.forward;
  const int64_t length = op.visibility.sequence_length, t = global_warp() % length,
                size = op.heads.size;
  if (global_warp() >= op.log_sums.size()) return;
  const Head<Row> h{op, global_warp() / length / op.heads.query,
                    global_warp() / length % op.heads.query};
  const float mean = dot(h.own(back.d_out)[t], h.own(op.out)[t], size);
  if (lane() == 0) means[global_warp()] = mean;

  Sums d_query;
  for (int64_t first = h.first_key(t); first <= t; first += kWarp) {
    const int64_t s = first + lane();
    const Pair pair = s <= t ? differentiate(h, back.d_out, t, s, mean) : Pair();
    d_query.add(h.keys(op.qkv), first, up_to_a_warp(t - first + 1), pair.d_score, size);
  }
  d_query.write(h.own(back.d_qkv)[t], 1, size);
}

// A warp for each key head of each token gathers from all who saw it, so no atomics are needed.
template <typename Row>
__global__ void key_gradients(const op::AttentionBackward back, const float* means) {
  const op::Attention& op = back.forward;
  const int64_t length = op.visibility.sequence_length, window = op.visibility.window,
                size = op.heads.size;
  if (global_warp() >= op.qkv.rows() * op.heads.kv) return;
  const int64_t s = global_warp() % length, group = global_warp() / length;
  const int64_t end = window > 0 && s + window < length ? s + window : length;
  const Head<Row> leader{op, group / op.heads.kv, group % op.heads.kv * op.heads.group()};

  Sums d_key, d_value;
  for (int64_t head = leader.head; head < leader.head + op.heads.group(); ++head) {
    const Head<Row> h{op, leader.sequence, head};
    for (int64_t first = s; first < end; first += kWarp) {
      const int64_t t = first + lane();
      const bool sees = t < end && h.first_key(t) <= s;
      if (__ballot_sync(kAllLanes, sees) == 0) continue;
      const Pair pair = sees ? differentiate(h, back.d_out, t, s, means[h.stats_at(t)]) : Pair();
      d_key.add(h.own(op.qkv), first, up_to_a_warp(end - first), pair.d_score, size);
      d_value.add(h.own(back.d_out), first, up_to_a_warp(end - first), pair.probability, size);
    }
  }
  d_key.write(leader.keys(back.d_qkv)[s], 1, size);
  d_value.write(leader.values(back.d_qkv)[s], 1, size);
}

__device__ int64_t place_of_token(const op::CachedAttention& op, int64_t t, int64_t head) {
  return op.places ? id_at(op.places, t * op.heads.kv + head) : id_at(op.owners.indices, t);
}

template <typename Row>
__device__ CachedRows<Row> cached_rows(const op::CachedAttention& op, int64_t t, int64_t head,
                                       bool values) {
  const int64_t column = (op.heads.query + (values ? op.heads.kv : 0) + head) * op.heads.size;
  return {op.cache,
          id_at(op.owners.slots, t),
          head,
          place_of_token(op, t, head),
          values ? PagedCache::kPage : 0,
          Row(op.qkv, t) + column};
}

// A warp for each key head of each token.
template <typename Row>
__global__ void append_to_cache(const op::CachedAttention op) {
  const int64_t t = global_warp() / op.heads.kv, head = global_warp() % op.heads.kv;
  if (t >= op.qkv.rows()) return;
  const auto keys = cached_rows<Row>(op, t, head, false);
  const auto values = cached_rows<Row>(op, t, head, true);
  const bool stays = t + 1 == op.qkv.rows() || id_at(op.owners.slots, t + 1) != keys.slot ||
                     place_of_token(op, t + 1, head) != keys.place;
  for (int64_t c = lane(); c < op.heads.size; c += kWarp) {
    if (op.places && c == op.heads.size - 1) keys.own.set_at(c, 0);
    if (!stays) continue;
    keys.stored(keys.place).set_at(c, keys.own.at(c));
    values.stored(keys.place).set_at(c, values.own.at(c));
  }
}

template <typename Row>
__global__ void cached_attention(const op::CachedAttention op) {
  const int64_t t = global_warp() / op.heads.query, head = global_warp() % op.heads.query,
                size = op.heads.size;
  if (t >= op.qkv.rows()) return;
  const auto keys = cached_rows<Row>(op, t, head / op.heads.group(), false);
  attend(
      Row(op.qkv, t) + head * size, keys, cached_rows<Row>(op, t, keys.head, true),
      window_start(keys.place, op.window), keys.place, size, [](int64_t) { return 1.0F; },
      Row(op.out, t) + head * size);
}

template <typename Visit>
void with_head_rows(Heads heads, std::initializer_list<ConstTensor> tensors, const Visit& visit) {
  if (heads.size > kLargestHead) {
    refuse(
        "a head size of {} is past the {} that the GPU's attention takes; use more heads, or "
        "--device cpu",
        heads.size, kLargestHead);
  }
  with_rows(tensors.begin()->type(), aligned({heads.size}, tensors), visit);
}

}  // namespace

void execute(const op::Attention& op, Stream& stream) {
  with_head_rows(op.heads, {op.qkv, op.out}, [&]<typename Row>() {
    launch(stream, attention<Row>, grid_for_warps(op.log_sums.size()), op);
  });
}

void execute(const op::AttentionBackward& op, Stream& stream) {
  const op::Attention& forward = op.forward;
  auto* means = static_cast<float*>(stream.scratch(forward.log_sums.bytes()));
  with_head_rows(
      forward.heads, {forward.qkv, forward.out, op.d_out, op.d_qkv}, [&]<typename Row>() {
        launch(stream, query_gradients<Row>, grid_for_warps(forward.log_sums.size()), op, means);
        launch(stream, key_gradients<Row>, grid_for_warps(forward.qkv.rows() * forward.heads.kv),
               op, means);
      });
}

void execute(const op::CachedAttention& op, Stream& stream) {
  with_head_rows(op.heads, {op.qkv, op.cache.pool, op.out}, [&]<typename Row>() {
    launch(stream, append_to_cache<Row>, grid_for_warps(op.qkv.rows() * op.heads.kv), op);
    launch(stream, cached_attention<Row>, grid_for_warps(op.qkv.rows() * op.heads.query), op);
  });
}

}  // namespace megalith::cuda
