// Attention of new tokens over a sequence's cached keys and values.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/cached_attention.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

void cached_attention(const op::CachedAttention& op, Team& team) {
  const Heads heads = op.heads;
  const int64_t tokens = op.qkv.rows();
  for (int64_t t = 0; t < tokens; ++t) {
    copy_row(Row(op.qkv, t) + heads.query_width(), op.cache.columns(), Row(op.cache, op.past + t));
  }

  const int64_t stride = round_up(op.cache.rows() + heads.size, 16);
  float* scratch = team.scratch(team.size() * stride);
  const float scale = 1 / std::sqrt(float(heads.size));
  team.for_each(tokens * heads.query, [&](int64_t task, int thread) HWY_ATTR {
    const int64_t t = task % tokens, head = task / tokens, end = op.past + t + 1;
    const int64_t seen = op.window > 0 ? std::min(end, op.window) : end, first = end - seen;
    const int64_t key_at = head / heads.group() * heads.size, value_at = key_at + heads.kv_width();
    float* sums = scratch + thread * stride;
    float* scores = sums + heads.size;

    const Row query = Row(op.qkv, t) + head * heads.size;
    for (int64_t j = 0; j < seen; ++j) {
      scores[j] = scale * dot(query, Row(op.cache, first + j) + key_at, heads.size);
    }
    const Vec shift = splat(*std::max_element(scores, scores + seen));
    Vec total = splat(0);
    for (const Part p : Parts{seen}) {
      const Vec odds = p.else_fill(exponential(Row(scores)[p] - shift), 0);
      Row(scores).set(p, odds);
      total = total + odds;
    }

    const float inverse = 1 / sum_of(total);
    std::fill_n(sums, heads.size, 0.0F);
    for (int64_t j = 0; j < seen; ++j) {
      const Row value = Row(op.cache, first + j) + value_at;
      for (const Part p : Parts{heads.size})
        Row(sums).add(p, value[p] * splat(scores[j] * inverse));
    }
    copy_row(Row(sums), heads.size, Row(op.out, t) + head * heads.size);
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::CachedAttention, cached_attention)
}  // namespace megalith::cpu
#endif
