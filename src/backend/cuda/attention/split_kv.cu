// Our own attention to the paged cache, for DMC and for what cuDNN refuses. A few tokens cannot
// fill a GPU, so each head's pages are split between warps, and a second kernel merges the splits
// by their log-sum-exps, in order.
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/cached_head.cuh"

namespace megalith::cuda {
namespace {

static_assert(PagedCache::kPage == kWarp, "each lane scores one entry of a page");

constexpr int64_t kWantedWarps = 4096, kMaxSplits = 64;
// A lane sums eight channels of the values. A wider head takes several warps.
constexpr int64_t kWarpChannels = 8 * kWarp;

// A row for each split of each query head of each token.
struct Splits {
  int64_t count;
  Tensor means;     // [rows, head size] fp32: the attention to that split's keys alone.
  Tensor log_sums;  // [rows] fp32
};

// Neighbouring warps take neighbouring query heads, which share their keys in the block's cache.
template <typename Row>
__global__ void attend_to_split(const op::CachedAttention op, Splits splits) {
  __shared__ float weights[kBlockWarps][kWarp];
  const int64_t size = op.heads.size, queries = op.qkv.rows() * op.heads.query;
  const int64_t query = global_warp() % queries, split = global_warp() / queries % splits.count;
  const int64_t channel = global_warp() / queries / splits.count * kWarpChannels;
  if (channel >= size) return;
  const int64_t t = query / op.heads.query, h = query % op.heads.query;
  const CachedHead<Row> head(op, t, h / op.heads.group());
  const Row q = Row(op.qkv, t) + h * size;
  const Parts own{size, channel / 8 + lane()};
  const int64_t first = window_start(head.cache_position, op.window);

  Vec8 sums{};
  float largest = -INFINITY, total = 0;
  for (int64_t start = (first / PagedCache::kPage + split) * PagedCache::kPage;
       start <= head.cache_position; start += splits.count * PagedCache::kPage) {
    const Row page = head.stored_key(start);
    const int64_t entry = start + lane();
    float score = -INFINITY;
    if (entry >= first && entry <= head.cache_position) {
      const Row key = entry == head.cache_position ? head.own_key() : page + lane() * size;
      score = 0;
      for (const Part p : Parts{size}) score += sum_of(q[p] * key[p]);
      score = soft_capped(score / sqrtf(float(size)), op.soft_cap);
    }
    const float before = largest;
    largest = fmaxf(largest, warp_max(score));
    const float fade = expf(before - largest), odds = expf(score - largest);
    total = total * fade + odds;
    sums = sums * fade;

    weights[warp_in_block()][lane()] = odds;
    __syncwarp();
    for (int j = 0; j < PagedCache::kPage && start + j <= head.cache_position && !own.empty();
         ++j) {
      const Row value = start + j == head.cache_position ? head.own_value()
                                                         : page + (PagedCache::kPage + j) * size;
      sums = sums + value[*own] * weights[warp_in_block()][j];
    }
    __syncwarp();
  }

  const int64_t row = query * splits.count + split;
  const bool has_keys = largest > -INFINITY;
  if (has_keys) total = warp_sum(total);
  if (!own.empty())
    typename Row::Floats(splits.means, row).set(*own, sums * (has_keys ? 1 / total : 0));
  if (channel == 0 && lane() == 0)
    float_at(splits.log_sums, row) = has_keys ? largest + logf(total) : -INFINITY;
}

template <typename Row>
__global__ void merge_splits(const op::CachedAttention op, Splits splits) {
  const ThreadPart p = thread_part(op.heads.size);
  if (p.row >= op.qkv.rows() * op.heads.query) return;
  const int64_t first = p.row * splits.count, end = first + splits.count;
  float largest = -INFINITY, total = 0;
  for (int64_t i = first; i < end; ++i) largest = fmaxf(largest, float_at(splits.log_sums, i));
  if (op.sinks) total = expf(Row(op.sinks).at(p.row % op.heads.query) - largest);
  Vec8 sums{};
  for (int64_t i = first; i < end; ++i) {
    const float share = expf(float_at(splits.log_sums, i) - largest);
    total += share;
    sums = sums + typename Row::Floats(splits.means, i)[p.part] * share;
  }
  (Row(op.out) + p.row * op.heads.size).set(p.part, sums * (1 / total));
}

}  // namespace

void attend_split(const op::CachedAttention& op, Stream& stream) {
  const int64_t size = op.heads.size, queries = op.qkv.rows() * op.heads.query;
  const int64_t count =
      std::clamp<int64_t>(kWantedWarps / queries, 1, std::min(kMaxSplits, op.cache.max_pages));
  // No smaller pass needs more than this, so preparing the largest pass allocates all the memory.
  const int64_t rows = std::max(queries, kWantedWarps), floats = rows * (size + 1);
  const Tensor memory(reinterpret_cast<uintptr_t>(stream.scratch(floats * 4)), DType::kF32, floats,
                      Memory::kDevice);
  const Splits splits{count, memory.as(DType::kF32, {rows, size}), memory.slice(rows * size, rows)};
  with_cached_rows(op, [&]<typename Row>() {
    launch(stream, attend_to_split<Row>,
           grid_for_warps(queries * count * ceil_div(size, kWarpChannels)), op, splits);
    launch(stream, merge_splits<Row>, grid_for_parts(queries, size), op, splits);
  });
}

}  // namespace megalith::cuda
