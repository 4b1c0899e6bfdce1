// Softmax, loss and gradient, with a block for each row of logits: one pass to read, one to write.
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

// Few rows are then in flight at once, so that the second pass finds its row in the L2 cache.
constexpr int kLossBlock = 1024;

// A logit's probability is e^(logit - shift) / total.
struct Softmax {
  float shift, total;
  float chosen;  // The label's logit.
  float largest;
};

template <typename Row>
__device__ Vec8 masked(Row logits, int64_t vocab, Part p) {
  const Vec8 values = logits[p];
  return eight([&](int i) { return p.at + i < vocab ? values[i] : -INFINITY; });
}

// The whole block takes part. A label of -1 belongs to another vocabulary shard.
template <typename Row>
__device__ Softmax softmax_of_row(Row logits, int64_t vocab, int32_t label, Parts mine) {
  // Read before the barriers below, since another thread may overwrite it after them.
  const float chosen = label < 0 ? 0 : logits.at(label);
  // A running softmax. The start is finite, so that a thread with no logits adds 0 and not NaN.
  float largest = -1e30F, total = 0;
  for (const Part p : mine) {
    const Vec8 x = masked(logits, vocab, p);
    const float before = largest;
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, x[i]);
    total = total * __expf(before - largest) +
            sum_of(eight([&](int i) { return __expf(x[i] - largest); }));
  }
  const float shift = block_max(largest);
  return {shift, block_sum(total * __expf(largest - shift)), chosen, shift};
}

__device__ Softmax softmax_of_parts(ConstTensor summaries, int64_t tokens, int64_t row) {
  const auto of = [&](int64_t i) { return &float_at(summaries, i * op::kSummaryWidth); };
  Softmax all{-INFINITY, 0, 0, -INFINITY};
  for (int64_t i = row; i < summaries.rows(); i += tokens)
    all.shift = fmaxf(all.shift, of(i)[op::kLogSumExp]);
  for (int64_t i = row; i < summaries.rows(); i += tokens) {
    all.total += __expf(of(i)[op::kLogSumExp] - all.shift);
    all.chosen += of(i)[op::kLabelLogit];
    all.largest = fmaxf(all.largest, of(i)[op::kLargestLogit]);
  }
  return all;
}

template <typename Row>
__global__ void __launch_bounds__(kLossBlock) cross_entropy(const op::CrossEntropy op) {
  const int64_t row = blockIdx.x;
  const Row logits(op.logits, row);
  const Parts mine{op.logits.columns(), threadIdx.x, blockDim.x};
  const int32_t label = local_id(id_at(op.labels, row), op.first_id, op.vocab);
  const float weight = float_at(op.weights, row);
  const Softmax all = op.summaries ? softmax_of_parts(op.summaries, op.logits.rows(), row)
                                   : softmax_of_row(logits, op.vocab, label, mine);
  if (threadIdx.x == 0) {
    float_at(op.losses, row) = weight * (logf(all.total) + (all.shift - all.chosen));
    if (op.correct) float_at(op.correct, row) = all.chosen >= all.largest ? weight : 0;
  }
  if (!op.loss_scale) return;

  const float scale = weight * float_at(op.loss_scale);
  const float inverse = (1 + 2 * op.z_loss * (logf(all.total) + all.shift)) / all.total;
  for (const Part p : mine) {
    const Vec8 x = masked(logits, op.vocab, p);
    logits.set(p, eight([&](int i) {
                 return (__expf(x[i] - all.shift) * inverse - (p.at + i == label ? 1.0F : 0.0F)) *
                        scale * soft_cap_slope(x[i], op.soft_cap);
               }));
  }
}

template <typename Row>
__global__ void __launch_bounds__(kLossBlock) logit_summary(const op::LogitSummary op) {
  const int64_t row = blockIdx.x;
  const int32_t label = local_id(id_at(op.labels, row), op.first_id, op.vocab);
  const Softmax part = softmax_of_row(Row(op.logits, row), op.vocab, label,
                                      {op.logits.columns(), threadIdx.x, blockDim.x});
  if (threadIdx.x != 0) return;
  float* out = &float_at(op.out, row * op::kSummaryWidth);
  out[op::kLogSumExp] = logf(part.total) + part.shift;
  out[op::kLabelLogit] = part.chosen;
  out[op::kLargestLogit] = op.vocab > 0 ? part.largest : -INFINITY;
}

template <typename Row>
__global__ void soft_cap(const op::SoftCap op) {
  const Parts mine{op.x.size(), global_thread()};
  if (mine.empty()) return;
  const Vec8 x = Row(op.x)[*mine];
  Row(op.x).set(*mine, eight([&](int i) { return soft_capped(x[i], op.cap); }));
}

// A thread for each pair. A reward is a small difference of long sums, so those are in double
// precision.
__global__ void dpo(const op::Dpo op) {
  const int64_t pair = global_thread();
  if (pair >= op.bounds.rows()) return;
  const int64_t first = id_at(op.bounds, 3 * pair), middle = id_at(op.bounds, 3 * pair + 1),
                end = id_at(op.bounds, 3 * pair + 2);
  double chosen = 0, rejected = 0;
  for (int64_t t = first; t < middle; ++t) chosen += float_at(op.losses, t);
  for (int64_t t = middle; t < end; ++t) rejected += float_at(op.losses, t);
  const float weight = op.finish_pair(pair, chosen, rejected, first == end);
  for (int64_t t = first; t < end; ++t)
    float_at(op.weights, t) = float_at(op.mask, t) * (t < middle ? weight : -weight);
}

Grid grid_for_rows(ConstTensor logits) {
  const int64_t threads = round_up(ceil_div(logits.columns(), 8), kWarp);
  return {logits.rows(), int(std::min<int64_t>(kLossBlock, threads))};
}

}  // namespace

void execute(const op::SoftCap& op, Stream& stream) {
  with_rows(op.x.type(), aligned({op.x.size()}, {op.x}), [&]<typename Row>() {
    launch(stream, soft_cap<Row>, grid_for_parts(1, op.x.size()), op);
  });
}

void execute(const op::CrossEntropy& op, Stream& stream) {
  with_rows(op.logits.type(), aligned({op.logits.columns()}, {op.logits}), [&]<typename Row>() {
    launch(stream, cross_entropy<Row>, grid_for_rows(op.logits), op);
  });
}

void execute(const op::Dpo& op, Stream& stream) {
  launch(stream, dpo, {ceil_div(op.bounds.rows(), kBlock)}, op);
}

void execute(const op::LogitSummary& op, Stream& stream) {
  with_rows(op.logits.type(), aligned({op.logits.columns()}, {op.logits}), [&]<typename Row>() {
    launch(stream, logit_summary<Row>, grid_for_rows(op.logits), op);
  });
}

}  // namespace megalith::cuda
