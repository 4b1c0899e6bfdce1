// What makes the delta rule's inputs: the short convolution, and the gates. Neighbouring threads
// take neighbouring channels.
#include "backend/cuda/gates.cuh"

namespace megalith::cuda {
namespace {

constexpr int64_t kBandTokens = 128;  // A thread of the backward pass takes this many.

// One channel of an op::Convolution.
template <typename Row>
struct Channel {
  __device__ float tap(int64_t lag) const {
    return Row(op.weight, channel).at(op.taps() - 1 - lag);
  }
  __device__ int64_t before(int64_t token) const {
    if (op.history) return id_at(op.token_slots.indices, token);
    return op.documents.before(token,
                               reinterpret_cast<const int32_t*>(op.documents.first_key.address()));
  }
  __device__ float input(int64_t token, int64_t lag) const {
    const ConstTensor slots = op.token_slots.slots;
    if (!op.history || (lag <= token && id_at(slots, token - lag) == id_at(slots, token)))
      return Row(op.x.matrix, token - lag).at(op.x.first + channel);
    return Row(op.history, id_at(slots, token) * op.taps() + (before(token) - lag) % op.taps())
        .at(channel);
  }
  __device__ float sum(int64_t token) const {
    float total = 0;
    for (int64_t lag = 0, most = before(token); lag < op.taps() && lag <= most; ++lag)
      total += tap(lag) * input(token, lag);
    return total;
  }

  const op::Convolution& op;
  int64_t channel;
};

template <typename Row>
__global__ void convolve(const op::Convolution op) {
  if (global_thread() >= op.y.size()) return;
  const float sum = Channel<Row>{op, global_thread() % op.x.size}.sum(global_thread() / op.x.size);
  Row(op.y).set_at(global_thread(), sum * sigmoid(sum).value);
}

template <typename Row>
__global__ void keep_history(const op::Convolution op) {
  const int64_t token = global_thread() / op.x.size, channel = global_thread() % op.x.size;
  if (token >= op.y.rows()) return;
  const int32_t slot = id_at(op.token_slots.slots, token);
  if (token + op.taps() < op.y.rows() && id_at(op.token_slots.slots, token + op.taps()) == slot)
    return;
  Row(op.history, slot * op.taps() + id_at(op.token_slots.indices, token) % op.taps())
      .set_at(channel, Row(op.x.matrix, token).at(op.x.first + channel));
}

// partials: [bands, channels, taps], or null. A band also goes over the tokens that read its last.
template <typename Row>
__global__ void convolve_backward(const op::ConvolutionBackward back, float* partials) {
  const op::Convolution& op = back.forward;
  const Channel<Row> own{op, global_thread() % op.x.size};
  const int64_t first = global_thread() / op.x.size * kBandTokens, end = first + kBandTokens;
  if (first >= op.y.rows()) return;
  // What later tokens have sent to token t - lag, and the weight's gradient by lag.
  float d_inputs[op::kMostTaps] = {}, d_taps[op::kMostTaps] = {};
  const int64_t last = end + op.taps() - 1 < op.y.rows() ? end + op.taps() - 1 : op.y.rows();
  for (int64_t t = last - 1; t >= first; --t) {
    const float sum = own.sum(t);
    const Gate gate = sigmoid(sum);
    const float d_sum = Row(op.y, t).at(own.channel) * (gate.value + sum * gate.slope);
    const int64_t before = own.before(t);
    for (int lag = 0; lag < op::kMostTaps; ++lag) {
      if (lag >= op.taps() || lag > before) continue;
      d_inputs[lag] += d_sum * own.tap(lag);
      if (partials && t < end) d_taps[lag] += d_sum * own.input(t, lag);
    }
    if (t < end) Row(back.dx.matrix, t).set_at(back.dx.first + own.channel, d_inputs[0]);
    for (int lag = 0; lag < op::kMostTaps; ++lag)
      d_inputs[lag] = lag + 1 < op::kMostTaps ? d_inputs[lag + 1] : 0;
  }
  for (int lag = 0; lag < op::kMostTaps; ++lag) {
    if (partials && lag < op.taps())
      partials[(global_thread() + 1) * op.taps() - 1 - lag] = d_taps[lag];
  }
}

__global__ void add_tap_bands(const float* partials, int64_t bands, Tensor d_weight) {
  if (global_thread() >= d_weight.size()) return;
  float sum = 0;
  for (int64_t band = 0; band < bands; ++band)
    sum += partials[band * d_weight.size() + global_thread()];
  float_at(d_weight, global_thread()) += sum;
}

template <typename Row>
__device__ op::DeltaGate gate_of(const op::DeltaGates& op, int64_t token, int64_t head) {
  const Row logits(op.logits.matrix);
  return {logits.at(op.logits.offset(token, 0) + head),
          logits.at(op.logits.offset(token, 1) + head), Row(op.log_rate).at(head),
          Row(op.bias).at(head)};
}

template <typename Row>
__global__ void delta_gates(const op::DeltaGates op) {
  const int64_t heads = op.logits.size, token = global_thread() / heads,
                head = global_thread() % heads;
  if (token >= op.gates.rows()) return;
  const op::DeltaGate gate = gate_of<Row>(op, token, head);
  float_at(op.gates, 2 * heads * token + head) = gate.beta;
  float_at(op.gates, 2 * heads * token + heads + head) = gate.g;
}

template <typename Row>
__global__ void delta_gates_backward(const op::DeltaGatesBackward op) {
  const int64_t heads = op.d_logits.size, token = global_thread() / heads,
                head = global_thread() % heads;
  if (token >= op.d_bias.rows()) return;
  const op::DeltaGate gate = gate_of<Row>(op.forward, token, head);
  const float* d_gates = &float_at(op.forward.gates, 2 * heads * token + head);
  const Row d_logits(op.d_logits.matrix);
  d_logits.set_at(op.d_logits.offset(token, 0) + head, d_gates[0] * gate.beta_slope);
  d_logits.set_at(op.d_logits.offset(token, 1) + head, d_gates[heads] * gate.g_slope);
  float_at(op.d_bias, global_thread()) = d_gates[heads] * gate.g_slope;
  float_at(op.d_log_rate, global_thread()) = d_gates[heads] * gate.g;
}

Grid grid_for_threads(int64_t threads) { return {ceil_div(threads, kBlock)}; }

}  // namespace

void execute(const op::Convolution& op, Stream& stream) {
  with_aligned_rows<false>(op.y.type(), [&]<typename Row>() {
    launch(stream, convolve<Row>, grid_for_threads(op.y.size()), op);
    if (op.history) launch(stream, keep_history<Row>, grid_for_threads(op.y.size()), op);
  });
}

void execute(const op::ConvolutionBackward& op, Stream& stream) {
  const int64_t bands = ceil_div(op.dx.tokens(), kBandTokens);
  auto* partials =
      op.d_weight ? static_cast<float*>(stream.scratch(bands * op.d_weight.bytes())) : nullptr;
  with_aligned_rows<false>(op.forward.y.type(), [&]<typename Row>() {
    launch(stream, convolve_backward<Row>, grid_for_threads(bands * op.dx.size), op, partials);
  });
  if (op.d_weight)
    launch(stream, add_tap_bands, grid_for_threads(op.d_weight.size()), partials, bands,
           op.d_weight);
}

void execute(const op::DeltaGates& op, Stream& stream) {
  with_aligned_rows<false>(op.bias.type(), [&]<typename Row>() {
    launch(stream, delta_gates<Row>, grid_for_threads(op.gates.size() / 2), op);
  });
}

void execute(const op::DeltaGatesBackward& op, Stream& stream) {
  with_aligned_rows<false>(op.forward.bias.type(), [&]<typename Row>() {
    launch(stream, delta_gates_backward<Row>, grid_for_threads(op.d_bias.size()), op);
  });
}

}  // namespace megalith::cuda
