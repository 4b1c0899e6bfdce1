// Sampling, with one block for each row. The top-k and top-p thresholds and the token itself are
// found by bisection over sums that the block makes in a fixed order, so nothing is sorted. The row
// stays in the L2 cache.
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

constexpr int kSamplingBlock = 1024;

// The sum of term(id) over the ids from `first` up to `end`. Every thread gets it.
template <typename Term>
__device__ float sum_over(int first, int end, const Term& term) {
  float total = 0;
  for (int id = first + int(threadIdx.x); id < end; id += int(blockDim.x)) total += term(id);
  return block_sum(total);
}

// The floats in rising order, numbered from 0.
__device__ float nth_float(uint32_t n) { return __uint_as_float(n >> 31 ? n & 0x7FFFFFFF : ~n); }

// Finds, bit by bit, the largest value v for which the values of at least v weigh `target` or more.
template <typename Weigh>
__device__ float threshold_for(const float* values, int count, float target, const Weigh& weigh) {
  uint32_t found = 0;
  for (uint32_t bit = 1U << 31; bit > 0; bit >>= 1) {
    const float trial = nth_float(found | bit);
    const auto above = [&](int id) { return values[id] >= trial ? weigh(values[id]) : 0; };
    if (sum_over(0, count, above) >= target) found |= bit;
  }
  return nth_float(found);
}

// The first id at which the running sum of the weights passes `target`. Whatever the rounding, it
// has some weight.
template <typename Weight>
__device__ int first_past(int count, float target, const Weight& weight) {
  int first = 0, end = count;
  while (end - first > 1) {
    const int middle = (first + end) / 2;
    const float lower = sum_over(first, middle, weight);
    if (lower > target || sum_over(middle, end, weight) == 0) {
      end = middle;
    } else {
      first = middle;
      target -= lower;
    }
  }
  return first;
}

// values[id] = f(id), for the whole block to read.
template <typename F>
__device__ void assign(float* values, int count, const F& f) {
  for (int id = int(threadIdx.x); id < count; id += int(blockDim.x)) values[id] = f(id);
  __syncthreads();
}

// Top-p: keeps the likeliest tokens until they hold the fraction `top_p` of the probability.
__device__ void keep_nucleus(float* odds, int vocab, float top_p) {
  const float target = fmaxf(top_p * sum_over(0, vocab, [&](int id) { return odds[id]; }), 1);
  const float threshold = threshold_for(odds, vocab, target, [](float x) { return x; });
  const float above =
      sum_over(0, vocab, [&](int id) { return odds[id] > threshold ? odds[id] : 0; });
  const float ties = ceilf((target - above) / threshold);
  const int last =
      first_past(vocab, ties - 0.5F, [&](int id) { return float(odds[id] == threshold); });
  assign(odds, vocab, [&](int id) {
    return odds[id] > threshold || (odds[id] == threshold && id <= last) ? odds[id] : 0;
  });
}

// In place, from scores of which `best` is the largest.
__device__ void find_odds(float* values, int vocab, float best, const Sampling& sampling) {
  if (sampling.temperature == 0) {
    const int first = first_past(vocab, 0, [&](int id) { return float(values[id] == best); });
    return assign(values, vocab, [&](int id) { return float(id == first); });
  }
  const float least =
      sampling.top_k > 0 && sampling.top_k < vocab
          ? threshold_for(values, vocab, float(sampling.top_k), [](float) { return 1.0F; })
          : -INFINITY;
  const float coldness = fminf(float(1 / sampling.temperature), 0x1p127F);
  assign(values, vocab,
         [&](int id) { return values[id] < least ? 0 : expf((values[id] - best) * coldness); });
  if (sampling.top_p < 1) keep_nucleus(values, vocab, float(sampling.top_p));
}

// With one block to a multiprocessor, nothing has to leave the registers.
__global__ void __launch_bounds__(kSamplingBlock, 1) sample(const op::Sample op) {
  const int64_t row = blockIdx.x;
  const int vocab = int(op.odds.columns());
  const float* logits = &float_at(op.logits, row * op.logits.columns());
  float* odds = &float_at(op.odds, row * vocab);

  float best = -INFINITY;
  assign(odds, vocab, [&](int id) {
    const bool repeats =
        op.seen && (id_at(op.seen, row * op.seen.columns() + id / 32) >> id % 32 & 1);
    const float score = (repeats ? op.sampling.penalised(logits[id]) : logits[id]) +
                        (op.bias ? float_at(op.bias, row * vocab + id) : 0);
    best = fmaxf(best, fabsf(score) < INFINITY ? score : INFINITY);
    return score;
  });
  best = block_max(best);

  int32_t drawn = op::Sample::kNotFinite;
  if (best < INFINITY) {
    find_odds(odds, vocab, best, op.sampling);
    const auto odds_of = [&](int id) { return odds[id]; };
    drawn = first_past(vocab, float_at(op.uniforms, row) * sum_over(0, vocab, odds_of), odds_of);
  }
  if (threadIdx.x == 0) reinterpret_cast<int32_t*>(op.ids.address())[row] = drawn;
}

// The largest of term(id). Every thread gets it.
template <typename Term>
__device__ float max_over(int count, const Term& term) {
  float largest = -INFINITY;
  for (int id = int(threadIdx.x); id < count; id += int(blockDim.x))
    largest = fmaxf(largest, term(id));
  return block_max(largest);
}

// Each of the few likeliest tokens takes two more reads of the row: one for its logit, and one for
// its id, which a float holds exactly.
__global__ void __launch_bounds__(kSamplingBlock, 1)
    log_probabilities(const op::LogProbabilities op) {
  const int64_t row = blockIdx.x, k = op.top_ids.columns();
  const int vocab = int(op.vocab), given = id_at(op.ids, row);
  const float* logits = &float_at(op.logits, row * op.logits.columns());
  float* values = &float_at(op.values, row * (1 + k));
  int32_t* top_ids = reinterpret_cast<int32_t*>(op.top_ids.address()) + row * k;

  const float best =
      max_over(vocab, [&](int id) { return fabsf(logits[id]) < INFINITY ? logits[id] : INFINITY; });
  const bool is_sound = given >= 0 && best < INFINITY;
  const float log_sum = logf(sum_over(0, vocab, [&](int id) { return expf(logits[id] - best); }));
  if (threadIdx.x == 0) values[0] = is_sound ? logits[given] - best - log_sum : NAN;

  float last = INFINITY;
  for (int i = 0, last_id = 0; i < k; ++i) {
    const auto is_left = [&](int id) {
      return logits[id] < last || (logits[id] == last && id > last_id);
    };
    const float next =
        max_over(vocab, [&](int id) { return is_left(id) ? logits[id] : -INFINITY; });
    last_id = int(-max_over(
        vocab, [&](int id) { return -float(is_left(id) && logits[id] == next ? id : vocab); }));
    last = next;
    if (threadIdx.x > 0) continue;
    values[1 + i] = is_sound ? last - best - log_sum : NAN;
    top_ids[i] = is_sound ? last_id : 0;
  }
}

Grid block_for_each_row(int64_t rows, int64_t vocab) {
  return {rows, int(std::min<int64_t>(kSamplingBlock, round_up(ceil_div(vocab, 32), kWarp)))};
}

}  // namespace

void execute(const op::Sample& op, Stream& stream) {
  launch(stream, sample, block_for_each_row(op.logits.rows(), op.odds.columns()), op);
}

void execute(const op::LogProbabilities& op, Stream& stream) {
  launch(stream, log_probabilities, block_for_each_row(op.logits.rows(), op.vocab), op);
}

}  // namespace megalith::cuda
