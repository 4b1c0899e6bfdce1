// The delta rule, in fp32. In training each thread is a Team of backend/delta_rule.h.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/delta_net/rule.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention/multiplier-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

#define MEGALITH_TEAM_CODE
#include "backend/delta_rule.h"

class ThreadTeam {
 public:
  explicit ThreadTeam(float* spare) : spare_(spare) {}  // With room for any one matrix.

  template <typename F>
  void each(int count, const F& f) const {
    for (int i = 0; i < count; ++i) f(i);
  }

  void product(ChunkMatrix c, ChunkMatrix a, ChunkMatrix b, bool add) const {
    const int depth = a.transposed ? a.rows : a.columns;
    const Dense right = b.transposed ? Dense{spare_, c.columns} : dense(b);
    if (b.transposed) transpose(dense(b), b.rows, b.columns, right);
    Multiplier().multiply(a.transposed ? dense(a).transposed() : dense(a).plain(), right, dense(c),
                          {c.rows, c.columns, depth}, add);
  }

  static void scale(ChunkMatrix out, const float* factors, ChunkMatrix x, float sign, bool add) {
    for (int i = 0; i < out.rows; ++i) {
      const Vec factor = splat(factors ? sign * factors[i] : sign);
      for (int64_t j = 0; j < out.columns; j += kLanes)
        put(hn::MulAdd(get(x[i] + j), factor, add ? get(out[i] + j) : splat(0)), out[i] + j);
    }
  }

  static void times(ChunkMatrix x, ChunkMatrix y) {
    for (int i = 0; i < x.rows; ++i) {
      for (int64_t j = 0; j < x.columns; j += kLanes) put(get(x[i] + j) * get(y[i] + j), x[i] + j);
    }
  }

  static void dots(float* sums, ChunkMatrix x, ChunkMatrix y, float sign, bool add) {
    for (int i = 0; i < x.rows; ++i)
      sums[i] = (add ? sums[i] : 0) + sign * dot(Row(x[i]), Row(y[i]), x.columns);
  }

  // Forward substitution: a row of t is the identity's, less l's row times the rows above.
  static void invert(ChunkMatrix t, ChunkMatrix l) {
    for (int i = 0; i < t.rows; ++i) {
      Multiplier().multiply(dense(l).at(i, 0).plain(), dense(t), dense(t).at(i, 0),
                            {1, t.columns, i}, false);
      for (int64_t j = 0; j < t.columns; j += kLanes) put(hn::Neg(get(t[i] + j)), t[i] + j);
      t[i][i] = 1;
    }
  }

  static void clear(ChunkMatrix x) { std::fill_n(x.data, x.rows * x.stride, 0.0F); }

  static void load(ChunkMatrix x, const ChunkOfHead& from) {
    for (int i = 0; i < x.rows; ++i) {
      const int64_t count = i < from.rows ? std::min<int64_t>(from.columns, x.columns) : 0;
      copy_row(Row(from.matrix, i) + from.offset, count, Row(x[i]));
      std::fill(x[i] + count, x[i] + x.columns, 0.0F);
    }
  }

  static void store(ChunkMatrix x, const ChunkOfHead& to) {
    for (int i = 0; i < to.rows; ++i)
      copy_row(Row(x[i]), std::min<int64_t>(to.columns, x.columns), Row(to.matrix, i) + to.offset);
  }

 private:
  static Dense dense(ChunkMatrix x) { return {x.data, x.stride}; }
  HWY_INLINE static Vec get(const float* from) { return hn::LoadU(Floats(), from); }
  HWY_INLINE static void put(Vec value, float* to) { hn::StoreU(value, Floats(), to); }

  float* spare_;
};

// task(rule, index) for each index below `count`.
template <typename Task>
void for_each_with_rule(const op::DeltaRule& op, KernelContext& context, int64_t count,
                        const Task& task) {
  const int64_t own = delta_team_floats(op),
                widest = std::max({op.key_width(), op.value_width(), op.kChunk});
  const int64_t floats = own + widest * widest;
  float* scratch = context.scratch(context.size() * floats);
  context.for_each(count, [&](int64_t index, int thread) HWY_ATTR {
    const ThreadTeam team(scratch + thread * floats + own);
    task(ChunkedDeltaRule<ThreadTeam>(op, team, scratch + thread * floats), index);
  });
}

// A thread takes a key head through all phases, while its part of the workspace is in the cache.
void run_key_heads(const op::DeltaRule& op, const op::DeltaRuleBackward* back,
                   KernelContext& context) {
  const int64_t group = op.in.group(), chunks = op.chunks();
  const int width = int(op.value_width());
  for_each_with_rule(op, context, op.sequences() * op.in.keys.count,
                     [&](const ChunkedDeltaRule<ThreadTeam>& rule, int64_t key_head) HWY_ATTR {
                       for (int64_t head = key_head * group; head < (key_head + 1) * group;
                            ++head) {
                         for (int64_t i = 0; i < chunks; ++i) rule.prepare(head * chunks + i);
                         rule.carry_state(head, 0, width, /*keeps=*/back != nullptr);
                         if (back) rule.carry_gradient(*back, head, 0, width);
                       }
                       for (int64_t i = 0; back && i < chunks; ++i)
                         rule.finish_gradients(*back, key_head * chunks + i);
                     });
}

void delta_rule(const op::DeltaRule& op, KernelContext& context) {
  run_key_heads(op, nullptr, context);
}

void delta_rule_backward(const op::DeltaRuleBackward& op, KernelContext& context) {
  run_key_heads(op.forward, &op, context);
}

// One token of one value head. `qk` is its query and then its key.
void delta_step(const op::DeltaSteps& op, int64_t token, int64_t head, const float* qk,
                float* state) {
  const int64_t depth = op.in.keys.size, size = op.out.size;
  const float* gates = op.in.gates.data<float>() + 2 * op.out.count * token + head;
  const Vec decay = splat(std::exp(gates[op.out.count]));
  const Row value = Row(op.in.values.matrix) + op.in.values.offset(token, head);
  for (const Part p : Parts{size}) {
    Vec seen = splat(0), out = splat(0);
    for (int64_t i = 0; i < depth; ++i)
      seen = hn::MulAdd(Row(state + i * size)[p], splat(qk[depth + i]), seen);
    const Vec change = (value[p] - decay * seen) * splat(gates[0]);
    for (int64_t i = 0; i < depth; ++i) {
      const Row row(state + i * size);
      const Vec updated = hn::MulAdd(change, splat(qk[depth + i]), row[p] * decay);
      row.set(p, updated);
      out = hn::MulAdd(updated, splat(qk[i]), out);
    }
    (Row(op.out.matrix) + op.out.offset(token, head)).set(p, out);
  }
}

void delta_steps(const op::DeltaSteps& op, KernelContext& context) {
  const auto *slots = op.token_slots.slots.data<int32_t>(),
             *indices = op.token_slots.indices.data<int32_t>();
  const int64_t heads = op.out.count, depth = op.in.keys.size, floats = depth * op.out.size;
  std::vector<int64_t> starts;
  for (int64_t t = 0; t < op.out.tokens(); ++t) {
    if (t == 0 || slots[t] != slots[t - 1]) starts.push_back(t);
  }
  float* scratch = context.scratch(context.size() * round_up(2 * depth, 16));
  context.for_each(std::ssize(starts) * heads, [&](int64_t index, int thread) HWY_ATTR {
    const int64_t first = starts[index / heads], head = index % heads,
                  key_head = head / op.in.group();
    float* state = op.states.data<float>() + (slots[first] * heads + head) * floats;
    float* qk = scratch + thread * round_up(2 * depth, 16);
    if (indices[first] == 0) std::fill_n(state, floats, 0.0F);
    for (int64_t t = first; t < op.out.tokens() && slots[t] == slots[first]; ++t) {
      copy_row(Row(op.in.queries.matrix) + op.in.queries.offset(t, key_head), depth, Row(qk));
      copy_row(Row(op.in.keys.matrix) + op.in.keys.offset(t, key_head), depth, Row(qk + depth));
      delta_step(op, t, head, qk, state);
    }
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::DeltaRule, delta_rule)
MEGALITH_DISPATCH(op::DeltaRuleBackward, delta_rule_backward)
MEGALITH_DISPATCH(op::DeltaSteps, delta_steps)
}  // namespace megalith::cpu
#endif
