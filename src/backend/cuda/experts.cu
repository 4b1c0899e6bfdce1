// A mixture of experts, apart from its matmuls: routing, and moving rows to and from the experts.
#include "backend/cuda/device.cuh"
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
  const int64_t k = op.chosen.columns(), choices = op.group_size() * k;
  const int64_t group = global_warp() / op.counts.columns();
  const int64_t expert = global_warp() % op.counts.columns();
  float sum = 0;
  for (int64_t i = group * choices + lane(); i < (group + 1) * choices; i += kWarp) {
    if (id_at(op.chosen, i) == expert) sum += float_at(op.token_weights, i / k);
  }
  sum = warp_sum(sum);
  if (lane() == 0) float_at(op.counts, global_warp()) = sum;
}

// A warp for each offset. It counts the choices of lower experts, and then numbers its own.
__global__ void sort_by_expert(const op::SortByExpert op) {
  const int64_t expert = global_warp(), choices = op.chosen.size();
  if (expert >= op.offsets.size()) return;
  int64_t next = 0;
  for (int64_t first = 0; first < choices; first += kWarp) {
    const int64_t i = first + lane();
    next += __popc(__ballot_sync(kAllLanes, i < choices && id_at(op.chosen, i) < expert));
  }
  if (lane() == 0) set_id_at(op.offsets, expert, next);
  for (int64_t first = 0; first < choices; first += kWarp) {
    const int64_t i = first + lane();
    const bool is_own = i < choices && id_at(op.chosen, i) == expert;
    const unsigned owners = __ballot_sync(kAllLanes, is_own);
    if (is_own) {
      const int64_t row = next + __popc(owners & ((1U << lane()) - 1));
      set_id_at(op.rows, i, row);
      set_id_at(op.tokens, row, i / op.chosen.columns());
    }
    next += __popc(owners);
  }
}

template <typename Row>
__global__ void scale_rows(const op::ScaleRows op) {
  const auto [choice, p] = thread_part(op.x.columns());
  if (choice >= op.x.rows()) return;
  const int64_t row = routing::row_of_choice(op.rows, choice);
  Row(op.out, row).set(p, Row(op.x, row)[p] * float_at(op.weights, choice));
}

// A warp for each row.
template <typename Row>
__global__ void dot_rows(const op::DotRows op) {
  if (global_warp() >= op.a.rows()) return;
  const int64_t row = routing::row_of_choice(op.rows, global_warp());
  float sum = 0;
  for (const Part p : Parts{op.a.columns(), lane(), kWarp})
    sum += sum_of(Row(op.a, row)[p] * Row(op.b, row)[p]);
  sum = warp_sum(sum);
  if (lane() == 0) float_at(op.sums, global_warp()) = sum;
}

template <typename Row>
__global__ void sum_rows(const op::SumRows op) {
  const auto [t, p] = thread_part(op.out.columns());
  if (t >= op.out.rows()) return;
  const int64_t k = op.rows.columns();
  Vec8 sum = op.accumulate ? Row(op.out, t)[p] : Vec8{};
  for (int64_t j = 0; j < k; ++j) sum = sum + Row(op.x, id_at(op.rows, t * k + j))[p];
  Row(op.out, t).set(p, sum);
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
  launch(stream, sort_by_expert, grid_for_warps(op.offsets.size()), op);
}

void execute(const op::ScaleRows& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.x.columns()}, {op.x, op.out}), [&]<typename Row>() {
    launch(stream, scale_rows<Row>, grid_for_parts(op.x.rows(), op.x.columns()), op);
  });
}

void execute(const op::DotRows& op, Stream& stream) {
  with_rows(op.a.type(), aligned({op.a.columns()}, {op.a, op.b}), [&]<typename Row>() {
    launch(stream, dot_rows<Row>, grid_for_warps(op.a.rows()), op);
  });
}

void execute(const op::SumRows& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.x.columns()}, {op.x, op.out}), [&]<typename Row>() {
    launch(stream, sum_rows<Row>, grid_for_parts(op.out.rows(), op.out.columns()), op);
  });
}

}  // namespace megalith::cuda
