// Rotary positions, activations and gates.
#include "backend/cuda/fp8.cuh"
#include "backend/cuda/gates.cuh"

namespace megalith::cuda {
namespace {

// The grid covers [tokens · query and key heads, pairs].
template <typename Row>
__global__ void rotary(const op::Rotary op) {
  const int64_t pairs = op.table.columns() / 2, heads = op.heads.query + op.heads.kv;
  const ThreadPart place = thread_part(pairs);
  const Part p = place.part;
  const int64_t t = place.row / heads;
  if (t >= op.qkv.rows()) return;
  const typename Row::Floats angles(
      op.query_table && place.row % heads < op.heads.query ? op.query_table : op.table,
      id_at(op.positions, t));
  const Row head = Row(op.qkv, t) + place.row % heads * op.heads.size;
  const Vec8 cos = angles[p], sin = (angles + pairs)[p] * (op.inverse ? -1.0F : 1.0F);
  const Vec8 a = head[p], b = (head + pairs)[p];
  head.set(p, eight([&](int i) { return a[i] * cos[i] - b[i] * sin[i]; }));
  (head + pairs).set(p, b * cos + a * sin);
}

// These two do this thread's part, and hand the result to write(row, part, values).
template <typename Row, ActivationKind kKind, typename Write>
__device__ __forceinline__ void activate(const op::Activation& op, const Write& write) {
  const int64_t width = op.y.columns();
  const auto [row, p] = thread_part(width);
  if (row >= op.y.rows()) return;
  const Vec8 x = Row(op.x, row)[p];
  const Vec8 y = eight([&](int i) { return x[i] * gate<kKind>(x[i]).value; });
  write(row, p, is_gated(kKind) ? y * (Row(op.x, row) + width)[p] : y);
}

template <typename Row, ActivationKind kKind, typename Write>
__device__ __forceinline__ void activate(const op::ActivationBackward& op, const Write& write) {
  const int64_t width = op.dy.columns();
  const auto [row, p] = thread_part(width);
  if (row >= op.dy.rows()) return;
  const Vec8 x = Row(op.x, row)[p];
  Vec8 dy = Row(op.dy, row)[p], y, slope;
  for (int i = 0; i < 8; ++i) {
    const Gate g = gate<kKind>(x[i]);
    y[i] = x[i] * g.value;
    slope[i] = g.value + x[i] * g.slope;
  }
  if constexpr (is_gated(kKind)) {
    const Vec8 up = (Row(op.x, row) + width)[p];
    write(row, Part{width + p.at, p.count}, dy * y);
    dy = dy * up;
    y = y * up;
  }
  write(row, p, dy * slope);
  if (op.y) Row(op.y, row).set(p, y);
}

template <typename Row, ActivationKind kKind, typename Op>
__global__ void activation(const Op op, const Tensor out) {
  activate<Row, kKind>(op, [&](int64_t row, Part p, Vec8 values) { Row(out, row).set(p, values); });
}

// The result is rounded as if it had been stored, so the fusion changes no value.
template <typename Row, ActivationKind kKind, typename Op>
__global__ void activation_to_fp8(const Op op, const ConstTensor amax, const Scaled out,
                                  const Tensor seen) {
  const DType type = out.values.type();
  const float multiplier = fp8_multiplier(float_at(amax), type, Scaling::kTensor);
  if (global_thread() == 0) float_at(out.scales) = 1 / multiplier;
  float largest = 0;
  activate<Row, kKind>(op, [&](int64_t row, Part p, Vec8 values) {
    values = Row::rounded(values);
    largest = amax_of(values, largest);
    codes_at(out.values, row, p.at) = encode(values, all_eight(multiplier), type);
  });
  if (seen) raise_amax(float_at(seen), largest);
}

template <typename Row, typename Op>
void launch_activation(const Op& op, ConstTensor narrow, Tensor out, Stream& stream) {
  using enum ActivationKind;
  const auto kernel = op.kind == kSwiglu    ? activation<Row, kSwiglu, Op>
                      : op.kind == kGeglu   ? activation<Row, kGeglu, Op>
                      : op.kind == kGeluErf ? activation<Row, kGeluErf, Op>
                                            : activation<Row, kGeluTanh, Op>;
  launch(stream, kernel, grid_for_parts(narrow.rows(), narrow.columns()), op, out);
}

template <typename Row, typename Op>
void launch_activation(const Op& op, ConstTensor narrow, const op::Quantize& cast, Stream& stream) {
  using enum ActivationKind;
  const auto kernel = op.kind == kSwiglu    ? activation_to_fp8<Row, kSwiglu, Op>
                      : op.kind == kGeglu   ? activation_to_fp8<Row, kGeglu, Op>
                      : op.kind == kGeluErf ? activation_to_fp8<Row, kGeluErf, Op>
                                            : activation_to_fp8<Row, kGeluTanh, Op>;
  launch(stream, kernel, grid_for_parts(narrow.rows(), narrow.columns()), op, cast.amax, cast.out,
         cast.seen);
}

template <typename Row>
__global__ void scale_heads(const op::Scale op) {
  const auto [head, p] = thread_part(op.x.size);
  if (head >= op.x.total()) return;
  const Vec8 x = head_of<Row>(op.x, head)[p] *
                 (op.stored_factor ? op.factor * Row(op.stored_factor).at(0) : op.factor);
  const Row out = head_of<Row>(op.out, head);
  out.set(p, op.accumulate ? out[p] + x : x);
}

// The function that a gate goes through, and its derivative.
__device__ Gate opened(GateKind kind, float x) {
  if (kind == GateKind::kSigmoid) return sigmoid(x);
  const Gate g = kind == GateKind::kSilu ? sigmoid(x) : gate<ActivationKind::kGeluTanh>(x);
  return {x * g.value, g.value + x * g.slope};
}

template <typename Row>
__global__ void apply_gate(const op::Gate op) {
  const auto [head, p] = thread_part(op.x.size);
  if (head >= op.x.total()) return;
  const Vec8 logits = head_of<Row>(op.gate, head)[p];
  const Vec8 values = eight([&](int i) { return opened(op.kind, logits[i]).value; });
  head_of<Row>(op.y, head).set(p, values * head_of<Row>(op.x, head)[p]);
}

template <typename Row>
__global__ void gate_backward(const op::GateBackward op) {
  const auto [head, p] = thread_part(op.x.size);
  if (head >= op.x.total()) return;
  const Vec8 logits = head_of<Row>(op.gate, head)[p], dy = head_of<Row>(op.dy, head)[p];
  Vec8 values, slopes;
  for (int i = 0; i < 8; ++i) {
    const Gate g = opened(op.kind, logits[i]);
    values[i] = g.value;
    slopes[i] = g.slope;
  }
  head_of<Row>(op.d_gate, head).set(p, dy * slopes * head_of<Row>(op.x, head)[p]);
  head_of<Row>(op.dx, head).set(p, dy * values);
}

}  // namespace

void execute(const op::Scale& op, Stream& stream) {
  with_rows(op.x.matrix.type(), aligned({op.x, op.out}), [&]<typename Row>() {
    launch(stream, scale_heads<Row>, grid_for_parts(op.x.total(), op.x.size), op);
  });
}

void execute(const op::Gate& op, Stream& stream) {
  with_rows(op.x.matrix.type(), aligned({op.gate, op.x, op.y}), [&]<typename Row>() {
    launch(stream, apply_gate<Row>, grid_for_parts(op.x.total(), op.x.size), op);
  });
}

void execute(const op::GateBackward& op, Stream& stream) {
  with_rows(op.x.matrix.type(), aligned({op.gate, op.x, op.dy, op.d_gate, op.dx}),
            [&]<typename Row>() {
              launch(stream, gate_backward<Row>, grid_for_parts(op.x.total(), op.x.size), op);
            });
}

void execute(const op::Rotary& op, Stream& stream) {
  const int64_t pairs = op.table.columns() / 2,
                rows = op.qkv.rows() * (op.heads.query + op.heads.kv);
  with_rows(op.qkv.type(), aligned({pairs, op.heads.size}, {op.qkv, op.table, op.query_table}),
            [&]<typename Row>() { launch(stream, rotary<Row>, grid_for_parts(rows, pairs), op); });
}

void execute(const op::Activation& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.y.columns()}, {op.x, op.y}),
            [&]<typename Row>() { launch_activation<Row>(op, op.y, op.y, stream); });
}

void execute(const op::ActivationBackward& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.dy.columns()}, {op.x, op.dy, op.dx, op.y}),
            [&]<typename Row>() { launch_activation<Row>(op, op.dy, op.dx, stream); });
}

void activate_and_quantize(const op::Quantize& op, Stream& stream) {
  with_aligned_rows(op.x.type(), [&]<typename Row>() {
    if (const auto& forward = op.activation)
      launch_activation<Row>(*forward, forward->y, op, stream);
    if (const auto& back = op.activation_backward)
      launch_activation<Row>(*back, back->dy, op, stream);
  });
}

}  // namespace megalith::cuda
