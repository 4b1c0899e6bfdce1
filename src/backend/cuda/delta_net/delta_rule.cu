// The delta rule. In training each block is a Team of backend/delta_rule.h, whose matrices lie in
// fp32 in global memory. A 16-bit run multiplies them on tensor cores, in TF32.
#include <mma.h>

#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

#define MEGALITH_TEAM_CODE __device__
#include "backend/delta_rule.h"

namespace wmma = nvcuda::wmma;

constexpr int64_t kMostTeams = 256;
constexpr int kStateColumns = 32;  // Columns of a state are independent, so teams share a head.

template <typename Row>
class BlockTeam {
 public:
  template <typename F>
  __device__ static void each(int count, const F& f) {
    for (int i = int(threadIdx.x); i < count; i += int(blockDim.x)) f(i);
    __syncthreads();
  }

  __device__ static void product(ChunkMatrix c, ChunkMatrix a, ChunkMatrix b, bool add) {
    using wmma::row_major, wmma::col_major;
    const int depth = a.transposed ? a.rows : a.columns;
    if constexpr (std::is_same_v<Row, typename Row::Floats>) {
      each_element(c, [&](int i, int j) {
        float sum = add ? c[i][j] : 0;
        for (int k = 0; k < depth; ++k)
          sum += (a.transposed ? a[k][i] : a[i][k]) * (b.transposed ? b[j][k] : b[k][j]);
        c[i][j] = sum;
      });
    } else if (a.transposed) {  // No product transposes both.
      on_tensor_cores<col_major, row_major>(c, a, b, depth, add);
    } else if (b.transposed) {
      on_tensor_cores<row_major, col_major>(c, a, b, depth, add);
    } else {
      on_tensor_cores<row_major, row_major>(c, a, b, depth, add);
    }
  }

  __device__ static void scale(ChunkMatrix out, const float* factors, ChunkMatrix x, float sign,
                               bool add) {
    each_element(out, [&](int i, int j) {
      out[i][j] = (factors ? sign * factors[i] : sign) * x[i][j] + (add ? out[i][j] : 0);
    });
  }
  __device__ static void times(ChunkMatrix x, ChunkMatrix y) {
    each_element(x, [&](int i, int j) { x[i][j] *= y[i][j]; });
  }
  __device__ static void dots(float* sums, ChunkMatrix x, ChunkMatrix y, float sign, bool add) {
    each(x.rows, [&](int i) {
      float sum = 0;
      for (const Part p : Parts{x.columns}) sum += sum_of(Floats(x[i])[p] * Floats(y[i])[p]);
      sums[i] = sign * sum + (add ? sums[i] : 0);
    });
  }
  // Forward substitution, with a thread for each column.
  __device__ static void invert(ChunkMatrix t, ChunkMatrix l) {
    each(t.columns, [&](int j) {
      for (int i = 0; i < t.rows; ++i) {
        float sum = i == j ? 1 : 0;
        for (int k = j; k < i; ++k) sum -= l[i][k] * t[k][j];
        t[i][j] = sum;
      }
    });
  }
  __device__ static void clear(ChunkMatrix x) {
    each_element(x, [&](int i, int j) { x[i][j] = 0; });
  }
  __device__ static void load(ChunkMatrix x, const ChunkOfHead& from) {
    each_element(x, [&](int i, int j) {
      x[i][j] = i < from.rows && j < from.columns ? Row(from.matrix, i).at(from.offset + j) : 0;
    });
  }
  __device__ static void store(ChunkMatrix x, const ChunkOfHead& to) {
    each_element(x, [&](int i, int j) {
      if (i < to.rows && j < to.columns) Row(to.matrix, i).set_at(to.offset + j, x[i][j]);
    });
  }

 private:
  using Floats = RowOf<float, true>;

  template <typename F>
  __device__ static void each_element(ChunkMatrix x, const F& f) {
    each(x.rows * x.columns, [&](int index) { f(index / x.columns, index % x.columns); });
  }

  // Each warp takes tiles of 16 x 16.
  template <typename LayoutA, typename LayoutB>
  __device__ static void on_tensor_cores(ChunkMatrix c, ChunkMatrix a, ChunkMatrix b, int depth,
                                         bool add) {
    const int across = c.columns / 16, warps = int(blockDim.x) / kWarp;
    for (int tile = warp_in_block(); tile < c.rows / 16 * across; tile += warps) {
      const int i = tile / across * 16, j = tile % across * 16;
      wmma::fragment<wmma::accumulator, 16, 16, 8, float> sums;
      wmma::fragment<wmma::matrix_a, 16, 16, 8, wmma::precision::tf32, LayoutA> left;
      wmma::fragment<wmma::matrix_b, 16, 16, 8, wmma::precision::tf32, LayoutB> right;
      add ? wmma::load_matrix_sync(sums, c[i] + j, c.stride, wmma::mem_row_major)
          : wmma::fill_fragment(sums, 0.0F);
      for (int k = 0; k < depth; k += 8) {
        wmma::load_matrix_sync(left, a.transposed ? a[k] + i : a[i] + k, a.stride);
        wmma::load_matrix_sync(right, b.transposed ? b[j] + k : b[k] + j, b.stride);
        for (int n = 0; n < left.num_elements; ++n) left.x[n] = wmma::__float_to_tf32(left.x[n]);
        for (int n = 0; n < right.num_elements; ++n) right.x[n] = wmma::__float_to_tf32(right.x[n]);
        wmma::mma_sync(sums, left, right, sums);
      }
      wmma::store_matrix_sync(c[i] + j, sums, c.stride, wmma::mem_row_major);
    }
    __syncthreads();
  }
};

enum class Phase { kPrepare, kOutput, kBothWays, kFinish };

constexpr int64_t slices_of(const op::DeltaRule& op) {
  return ceil_div(op.value_width(), kStateColumns);
}

// Asking for only one block on each multiprocessor keeps the compiler from spilling registers.
template <typename Row, Phase kPhase>
__global__ void __launch_bounds__(kBlock, 1)
    delta_phase(const op::DeltaRuleBackward back, int64_t tasks, float* scratch) {
  const op::DeltaRule& op = back.forward;
  const BlockTeam<Row> team;
  const ChunkedDeltaRule<BlockTeam<Row>> rule(op, team,
                                              scratch + blockIdx.x * delta_team_floats(op));
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    if constexpr (kPhase == Phase::kPrepare) {
      rule.prepare(task);
    } else if constexpr (kPhase == Phase::kFinish) {
      rule.finish_gradients(back, task);
    } else {
      const int first = int(task % slices_of(op)) * kStateColumns,
                left = int(op.value_width()) - first;
      const int count = left < kStateColumns ? left : kStateColumns;
      rule.carry_state(task / slices_of(op), first, count, /*keeps=*/kPhase == Phase::kBothWays);
      if constexpr (kPhase == Phase::kBothWays)
        rule.carry_gradient(back, task / slices_of(op), first, count);
    }
  }
}

void run_phases(const op::DeltaRuleBackward& back, Stream& stream) {
  const op::DeltaRule& op = back.forward;
  const int64_t heads = op.sequences() * op.out.count;
  const int64_t most = std::min(kMostTeams, heads * std::max(op.chunks(), slices_of(op)));
  auto* scratch =
      static_cast<float*>(stream.scratch(most * delta_team_floats(op) * int64_t{sizeof(float)}));
  const auto run = [&](auto kernel, int64_t tasks) {
    launch(stream, kernel, {std::min(most, tasks)}, back, tasks, scratch);
  };
  with_aligned_rows<false>(op.out.matrix.type(), [&]<typename Row>() {
    run(delta_phase<Row, Phase::kPrepare>, heads * op.chunks());
    if (!back.d_gates) return run(delta_phase<Row, Phase::kOutput>, heads * slices_of(op));
    run(delta_phase<Row, Phase::kBothWays>, heads * slices_of(op));
    run(delta_phase<Row, Phase::kFinish>, heads / op.in.group() * op.chunks());
  });
}

// A thread for each column of each token's value heads. That of a sequence's first token in the
// pass takes its column of the state through all of them.
template <typename Row>
__global__ void delta_steps(const op::DeltaSteps op) {
  const int64_t size = op.out.size, heads = op.out.count, depth = op.in.keys.size;
  const int64_t column = global_thread() % size, head = global_thread() / size % heads;
  const int64_t first = global_thread() / size / heads;
  const ConstTensor slots = op.token_slots.slots;
  if (first >= op.out.tokens() || (first > 0 && id_at(slots, first - 1) == id_at(slots, first)))
    return;
  float* state = &float_at(op.states, (id_at(slots, first) * heads + head) * depth * size + column);
  for (int64_t i = 0; id_at(op.token_slots.indices, first) == 0 && i < depth; ++i)
    state[i * size] = 0;

  for (int64_t t = first; t < op.out.tokens() && id_at(slots, t) == id_at(slots, first); ++t) {
    const Row query = Row(op.in.queries.matrix) + op.in.queries.offset(t, head / op.in.group());
    const Row key = Row(op.in.keys.matrix) + op.in.keys.offset(t, head / op.in.group());
    const float beta = float_at(op.in.gates, 2 * heads * t + head);
    const float decay = expf(float_at(op.in.gates, 2 * heads * t + heads + head));
    float seen = 0, out = 0;
    for (int64_t i = 0; i < depth; ++i) seen += state[i * size] * key.at(i);
    const float change =
        beta * (Row(op.in.values.matrix).at(op.in.values.offset(t, head) + column) - decay * seen);
    for (int64_t i = 0; i < depth; ++i) {
      const float updated = decay * state[i * size] + change * key.at(i);
      state[i * size] = updated;
      out += updated * query.at(i);
    }
    Row(op.out.matrix).set_at(op.out.offset(t, head) + column, out);
  }
}

}  // namespace

void execute(const op::DeltaRule& op, Stream& stream) { run_phases({.forward = op}, stream); }

void execute(const op::DeltaRuleBackward& op, Stream& stream) { run_phases(op, stream); }

void execute(const op::DeltaSteps& op, Stream& stream) {
  with_aligned_rows<false>(op.out.matrix.type(), [&]<typename Row>() {
    launch(stream, delta_steps<Row>, {ceil_div(op.out.total() * op.out.size, kBlock)}, op);
  });
}

}  // namespace megalith::cuda
