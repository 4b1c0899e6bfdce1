// A mixture of experts, apart from its matmuls: routing, moving rows to and from the experts, and
// their activation.
#include "backend/cuda/gates.cuh"
#include "backend/routing.h"

namespace megalith::cuda {
namespace {

__global__ void route_tokens(const op::Route op) {
  if (global_thread() < op.logits.rows()) routing::route(op, global_thread());
}

__global__ void route_tokens_backward(const op::RouteBackward op) {
  if (global_thread() < op.d_logits.rows()) routing::route_backward(op, global_thread());
}

// A warp for each count.
__global__ void count_choices(const op::CountChoices op) {
  if (global_warp() >= op.counts.size()) return;
  const int64_t k = op.chosen.columns(), expert = global_warp() % op.counts.columns();
  const int64_t first = global_warp() / op.counts.columns() * op.runs.length - op.runs.first_token;
  const int64_t end = std::min(first + op.runs.length, op.chosen.rows());
  float sum = 0;
  for (int64_t i = std::max<int64_t>(first, 0) * k + lane(); i < end * k; i += kWarp) {
    if (id_at(op.chosen, i) == expert && float_at(op.token_weights, i / k) != 0) ++sum;
  }
  sum = warp_sum(sum);
  if (lane() == 0) float_at(op.counts, global_warp()) = sum;
}

// The sort has three steps. In this one a warp leaves each expert's padded count in the next
// offset.
__global__ void count_rows(const op::SortByExpert op) {
  if (global_thread() < op.rows.size()) set_id_at(op.rows, global_thread(), -1);
  if (global_thread() < op.choices.size()) set_id_at(op.choices, global_thread(), -1);
  if (global_warp() >= op.experts()) return;
  float count = 0;
  for (int64_t i = lane(); i < op.chosen.size(); i += kWarp)
    count += float(id_at(op.chosen, i) == op.first_expert() + global_warp());
  count = warp_sum(count);
  if (lane() == 0) set_id_at(op.offsets, global_warp() + 1, round_up(int64_t(count), op.multiple));
}

__global__ void sum_counts(const op::SortByExpert op) {
  set_id_at(op.offsets, 0, 0);
  for (int64_t e = 1; e <= op.experts(); ++e)
    set_id_at(op.offsets, e, id_at(op.offsets, e - 1) + id_at(op.offsets, e));
  if (op.uses_every_row()) set_id_at(op.offsets, op.experts(), op.choices.size());
}

// A warp for each expert.
__global__ void number_rows(const op::SortByExpert op) {
  if (global_warp() >= op.experts()) return;
  int64_t next = id_at(op.offsets, global_warp());
  for (int64_t first = 0; first < op.chosen.size(); first += kWarp) {
    const int64_t i = first + lane();
    const bool is_own =
        i < op.chosen.size() && id_at(op.chosen, i) == op.first_expert() + global_warp();
    const unsigned owners = __ballot_sync(kAllLanes, is_own);
    if (is_own) {
      const int64_t row = next + __popc(owners & ((1U << lane()) - 1));
      set_id_at(op.rows, i, row);
      set_id_at(op.choices, row, i);
    }
    next += __popc(owners);
  }
}

template <typename Row>
__global__ void scale_rows(const op::ScaleRows op) {
  const auto [t, p] = thread_part(op.x.columns());
  if (t < op.x.rows()) Row(op.out, t).set(p, Row(op.x, t)[p] * float_at(op.weights, t));
}

template <typename Row>
__global__ void sum_rows(const op::SumRows op) {
  const auto [t, p] = thread_part(op.out.columns());
  if (t >= op.out.rows()) return;
  const int64_t k = op.rows.columns();
  Vec8 sum = op.accumulate ? Row(op.out, t)[p] : Vec8{};
  for (int64_t j = 0; j < k; ++j) {
    if (const int64_t row = id_at(op.rows, t * k + j); row >= 0) sum = sum + Row(op.x, row)[p];
  }
  Row(op.out, t).set(p, sum);
}

// The next kernels have a warp for each row, so a row that is not in use costs almost nothing.
template <typename Row>
__global__ void spread_rows(const op::SpreadRows op) {
  const routing::SortedRow held(op.order, global_warp());
  if (!held.is_in_use) return;
  const Row x(op.x, held.choice < 0 ? 0 : held.choice / op.order.chosen.columns());
  for (const Part p : Parts{op.x.columns(), lane(), kWarp})
    Row(op.out, global_warp()).set(p, held.choice < 0 ? Vec8{} : x[p]);
}

// An activation is the product of its branches, of which an ungated one has only the first.
struct Branches {
  Vec8 first, first_slope, second, second_slope;
};

template <typename Row>
__device__ Branches branches_of(const op::ExpertActivation& op, Row x, Part p) {
  const Vec8 ones = eight([](int) { return 1.0F; });
  Branches b{x[p], {}, is_gated(op.kind) ? (x + op.y.columns())[p] : ones, ones};
  const float limit = op.clamp ? op.clamp.limit : INFINITY, alpha = op.clamp ? op.clamp.alpha : 1;
  for (int i = 0; i < 8; ++i) {
    const bool is_high = b.first[i] > limit;
    const float in = is_high ? limit : b.first[i];
    const Gate g = op.kind == ActivationKind::kSwiglu    ? sigmoid(alpha * in)
                   : op.kind == ActivationKind::kGeluErf ? gate<ActivationKind::kGeluErf>(in)
                                                         : gate<ActivationKind::kGeluTanh>(in);
    b.first[i] = in * g.value;
    b.first_slope[i] = is_high ? 0 : g.value + alpha * in * g.slope;
    if (fabsf(b.second[i]) > limit)
      b.second[i] = copysignf(limit, b.second[i]), b.second_slope[i] = 0;
    if (op.clamp) b.second[i] += 1;
  }
  return b;
}

template <typename Row>
__global__ void expert_activation(const op::ExpertActivation op) {
  const int64_t row = global_warp();
  const routing::SortedRow held(op.order, row);
  if (!held.is_in_use) return;
  for (const Part p : Parts{op.y.columns(), lane(), kWarp}) {
    const Branches b = branches_of(op, Row(op.x, row), p);
    Row(op.y, row).set(p, b.first * b.second * held.weight_in(op.weights));
  }
}

template <typename Row>
__global__ void expert_activation_backward(const op::ExpertActivationBackward op) {
  const op::ExpertActivation& forward = op.forward;
  const int64_t row = global_warp(), width = op.dy.columns();
  const routing::SortedRow held(forward.order, row);
  if (!held.is_in_use) return;
  const float weight = held.weight_in(forward.weights);
  float sum = 0;
  for (const Part p : Parts{width, lane(), kWarp}) {
    const Branches b = branches_of(forward, Row(forward.x, row), p);
    const Vec8 value = b.first * b.second, dy = Row(op.dy, row)[p], d_value = dy * weight;
    sum += sum_of(value * dy);
    Row(op.dx, row).set(p, d_value * b.first_slope * b.second);
    if (is_gated(forward.kind))
      (Row(op.dx, row) + width).set(p, d_value * b.first * b.second_slope);
    Row(forward.y, row).set(p, value * weight);
  }
  sum = warp_sum(sum);
  if (lane() == 0 && held.choice >= 0) float_at(op.d_weights, held.choice) += sum;
}

}  // namespace

// Small blocks spread the few tokens over more multiprocessors.
void execute(const op::Route& op, Stream& stream) {
  launch(stream, route_tokens, {ceil_div(op.logits.rows(), kWarp), kWarp}, op);
}

void execute(const op::RouteBackward& op, Stream& stream) {
  launch(stream, route_tokens_backward, {ceil_div(op.d_logits.rows(), kWarp), kWarp}, op);
}

void execute(const op::CountChoices& op, Stream& stream) {
  launch(stream, count_choices, grid_for_warps(op.counts.size()), op);
}

void execute(const op::SortByExpert& op, Stream& stream) {
  const int64_t threads = std::max({op.rows.size(), op.choices.size(), kWarp * op.experts()});
  launch(stream, count_rows, {ceil_div(threads, kBlock)}, op);
  launch(stream, sum_counts, {.blocks = 1, .threads = 1}, op);
  launch(stream, number_rows, grid_for_warps(op.experts()), op);
}

void execute(const op::ScaleRows& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.x.columns()}, {op.x, op.out}), [&]<typename Row>() {
    launch(stream, scale_rows<Row>, grid_for_parts(op.x.rows(), op.x.columns()), op);
  });
}

void execute(const op::SpreadRows& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.x.columns()}, {op.x, op.out}), [&]<typename Row>() {
    launch(stream, spread_rows<Row>, grid_for_warps(op.out.rows()), op);
  });
}

void execute(const op::ExpertActivation& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.y.columns()}, {op.x, op.y}), [&]<typename Row>() {
    launch(stream, expert_activation<Row>, grid_for_warps(op.x.rows()), op);
  });
}

void execute(const op::ExpertActivationBackward& op, Stream& stream) {
  const bool is_aligned = aligned({op.dy.columns()}, {op.forward.x, op.forward.y, op.dy, op.dx});
  with_rows(op.dx.type(), is_aligned, [&]<typename Row>() {
    launch(stream, expert_activation_backward<Row>, grid_for_warps(op.dx.rows()), op);
  });
}

void execute(const op::SumRows& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.x.columns()}, {op.x, op.out}), [&]<typename Row>() {
    launch(stream, sum_rows<Row>, grid_for_parts(op.out.rows(), op.out.columns()), op);
  });
}

}  // namespace megalith::cuda
