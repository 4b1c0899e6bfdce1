// Conformance of the paged cache, and of Dynamic Memory Compression.
#include <numeric>

#include "backend/conformance.h"

namespace megalith {
namespace {

using enum DType;
using namespace reference;

constexpr int64_t kSlots = 3, kLength = 300, kPages = ceil_div(kLength, PagedCache::kPage);

Matrix matrix_of(const std::vector<std::vector<double>>& rows) {
  Matrix matrix(Shape(std::ssize(rows), std::ssize(rows[0])));
  matrix.values.clear();
  for (const auto& row : rows) matrix.values.insert(matrix.values.end(), row.begin(), row.end());
  return matrix;
}

// The second layer of two, whose pages are in no order.
std::vector<int32_t> shuffled_table(Heads heads) {
  std::vector<int32_t> table(kSlots * kPages * 2 * heads.kv);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937(1));
  return table;
}

// How many tokens each slot brings to each pass.
constexpr int64_t kPasses[][kSlots] = {{1, 0, 0}, {203, 37, 1}, {1, 1, 3}, {0, 1, 5}, {70, 2, 0},
                                       {1, 1, 1}, {0, 0, 1},    {1, 0, 2}, {2, 1, 1}};

// A pass's rows, cut from each slot's whole sequence.
struct Rows {
  std::vector<int32_t> slots, indices;

  Rows(const int64_t (&counts)[kSlots], std::span<int32_t> fed) {
    for (const int32_t slot : {2, 0, 1}) {
      for (int64_t i = 0; i < counts[slot]; ++i) {
        slots.push_back(slot);
        indices.push_back(fed[slot]++);
      }
    }
  }

  Matrix of(std::span<const Matrix> sequences) const {
    Matrix rows(Shape(std::ssize(slots), sequences[0].columns()));
    for (int64_t t = 0; t < rows.rows(); ++t) {
      for (int64_t j = 0; j < rows.columns(); ++j) rows(t, j) = sequences[slots[t]](indices[t], j);
    }
    return rows;
  }
};

TEST_P(Conformance, CachedAttentionInPiecesEqualsTheWhole) {
  struct Case {
    Heads heads;
    int64_t window = 0;
    bool tells_the_host = false;  // Which lets a GPU use cuDNN.
    bool has_sinks = false;
  };
  for (const auto& [heads, window, tells_the_host, has_sinks] :
       {Case{{4, 2, 13}}, Case{{2, 1, 72}, 41}, Case{{1, 1, 64}}, Case{{1, 1, 256}},
        Case{{1, 1, 512}, 70}, Case{{4, 2, 64}, 0, true}, Case{{2, 2, 16}, 41, true},
        Case{{4, 2, 8}, 0, false, true}}) {
    const std::vector<int32_t> table = shuffled_table(heads);
    const PagedCache cache{blank({std::ssize(table) * 2 * PagedCache::kPage, heads.size}),
                           put_ids(table).as(kI32, {kSlots * kPages, 2 * heads.kv}), kPages,
                           heads.kv};
    const op::Attention whole{.heads = heads,
                              .attention_mask = {.sequence_length = kLength, .window = window}};
    const Operand sinks = has_sinks ? random(heads.query, 3) : Operand();
    std::vector<Matrix> inputs, outputs;
    for (int slot = 0; slot < kSlots; ++slot) {
      inputs.push_back(random({kLength, heads.qkv_width()}));
      AttentionResult all =
          attention(whole, inputs[slot], {}, Matrix(Shape(kLength, heads.query_width())));
      for (int64_t i = 0; has_sinks && i < all.out.shape.size(); ++i) {
        const int64_t head = i / heads.size % heads.query;
        all.out.values[i] /=
            1 + std::exp(sinks(head) - all.log_sums(head, i / heads.query_width()));
      }
      outputs.push_back(all.out);
    }
    int32_t fed[kSlots] = {};
    for (const auto& counts : kPasses) {
      const Rows rows(counts, fed);
      const Tensor out = blank({std::ssize(rows.slots), heads.query_width()});
      TokenSlots token_slots{put_ids(rows.slots), put_ids(rows.indices)};
      if (tells_the_host)
        token_slots.host_slots = ConstTensor::on_host(rows.slots.data(), kI32, out.rows());
      run(op::CachedAttention{heads,
                              window,
                              token_slots,
                              {},
                              put(rows.of(inputs)).tensor,
                              cache,
                              out,
                              0,
                              sinks.tensor});
      // cuDNN's tensor cores round the probabilities, as they do in training.
      const bool rounds = tells_the_host && backend_->is_gpu();
      EXPECT_TRUE(near(out, rows.of(outputs), 2e-6 + (rounds ? rounding(type()) : 0)))
          << "heads of " << heads.size << ", pass " << &counts - kPasses;
    }
  }
}

TEST_P(Conformance, MergedAttentionInPiecesEqualsTokenByToken) {
  // Keys are uniform within ±1.73, so at -1.5 most runs outgrow the window.
  for (const auto& [heads, dmc] :
       {std::pair(Heads{4, 2, 13}, Dmc{-1.5F, 12}), std::pair(Heads{2, 2, 72}, Dmc{1.5F, 1}),
        std::pair(Heads{3, 1, 16}, Dmc{-0.5F, 0})}) {
    const std::vector<int32_t> table = shuffled_table(heads);
    const PagedCache cache{blank({std::ssize(table) * 2 * PagedCache::kPage, heads.size}),
                           put_ids(table).as(kI32, {kSlots * kPages, 2 * heads.kv}), kPages,
                           heads.kv};
    const Tensor state = blank({kSlots * heads.kv, 2}, kI32);
    const Tensor rings = blank({kSlots * heads.kv * dmc.ring_rows(), 2 * heads.size + 1}, kF32);
    std::vector<Matrix> inputs, outputs;
    for (int slot = 0; slot < kSlots; ++slot) {
      inputs.push_back(random({kLength, heads.qkv_width()}));
      outputs.push_back(merged_attention(heads, dmc, inputs[slot]));
    }
    int32_t fed[kSlots] = {};
    for (const auto& counts : kPasses) {
      const Rows rows(counts, fed);
      const int64_t tokens = std::ssize(rows.slots);
      const TokenSlots token_slots{put_ids(rows.slots), put_ids(rows.indices)};
      const Tensor qkv = put(rows.of(inputs)).tensor,
                   cache_positions = blank({tokens, heads.kv}, kI32);
      const Tensor out = blank({tokens, heads.query_width()});
      run(op::MergeRuns{heads, dmc, token_slots, qkv, cache_positions, state, rings});
      run(op::CachedAttention{heads, 0, token_slots, cache_positions, qkv, cache, out});
      // The means are rounded to the type, keys and values both.
      EXPECT_TRUE(near(out, rows.of(outputs), 4e-6 + 2 * rounding(type())))
          << "pass " << &counts - kPasses;
    }
  }
}

// A forced append, a merge, a tie that appends, and a merge; worked out in double precision from
// the released algorithm, to five places.
TEST_P(Conformance, DmcByHand) {
  const Heads heads{1, 1, 4};
  const Tensor qkv = put(matrix_of({{1, 0, 0, 0, /**/ 1, 2, 0, 9, /**/ 1, 0, 0, 0},
                                    {0, 1, 1, -5, /**/ 0, 1, 1, 6, /**/ 0, 1, 0, 0},
                                    {1, 1, 0, -4, /**/ 2, 0, 1, 5, /**/ 0, 0, 1, 0},
                                    {1, -1, 1, 0, /**/ 1, 1, -1, 8, /**/ 0, 0, 0, 1}}))
                         .tensor;
  std::vector<std::vector<double>> turns;
  for (const double t : {0, 1, 2, 3}) {
    turns.push_back({std::cos(t), std::cos(t / 100), std::sin(t), std::sin(t / 100)});
  }
  const TokenSlots token_slots{put_ids({0, 0, 0, 0}), put_ids({0, 1, 2, 3})};
  const PagedCache cache{blank({2 * PagedCache::kPage, 4}), put_ids({0}).as(kI32, {1, 1}), 1};
  const Tensor cache_positions = blank({4, 1}, kI32), out = blank({4, 4});
  run(op::MergeRuns{heads, Dmc(), token_slots, qkv, cache_positions, blank({1, 2}, kI32),
                    blank({12, 9}, kF32)});
  run(op::Rotary{heads, qkv, token_slots.indices, put(matrix_of(turns), kF32).tensor});
  run(op::CachedAttention{heads, 0, token_slots, cache_positions, qkv, cache, out});

  const double slack = 5e-6 + 2 * rounding(type());
  EXPECT_TRUE(near(out,
                   matrix_of({{1, 0, 0, 0},
                              {0.66346, 0.33654, 0, 0},
                              {0.35695, 0.18106, 0.46199, 0},
                              {0.11736, 0.05953, 0.34953, 0.47358}}),
                   slack));
  EXPECT_TRUE(near(cache.pool.slice(0, 2),
                   matrix_of({{0.07528, 1.66338, 0.74012, 0}, {-1.38911, 0.57510, 0.35026, 0}}),
                   slack));
  EXPECT_TRUE(near(cache.pool.slice(PagedCache::kPage, 2),
                   matrix_of({{0.66346, 0.33654, 0, 0}, {0, 0, 0.42464, 0.57536}}), slack));
}

}  // namespace
}  // namespace megalith
