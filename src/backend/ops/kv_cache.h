// Attention over a paged cache of keys and values, as in generation.
#pragma once

#include "backend/ops/operand.h"

namespace megalith {

// The keys and values of many sequences, each of which holds a slot. Every key head of every slot
// has its own list of pages, and so its own length.
struct PagedCache {
  static constexpr int64_t kPage = 32;  // Entries.

  Tensor pool;        // [pages · 2·kPage, head size]: a page's keys, then its values.
  ConstTensor table;  // [slots · max_pages, the key heads of all layers] int32: page numbers.
  int64_t max_pages = 0;
  int64_t first_head = 0;  // This layer's.

  // The index in `table` of the page that holds an entry.
  constexpr int64_t cell(int64_t slot, int64_t head, int64_t entry) const {
    return (slot * max_pages + entry / kPage) * table.columns() + first_head + head;
  }
  // The pool's row for that entry's key. Its value is kPage rows on.
  static constexpr int64_t key_row(int64_t page, int64_t entry) {
    return page * 2 * kPage + entry % kPage;
  }
};

// Which sequence of the cache each token of a pass continues. All are [tokens] int32.
// One sequence's rows are neighbours, and in order.
struct TokenSlots {
  ConstTensor slots;
  ConstTensor indices;     // How many tokens of its sequence come before each.
  ConstTensor host_slots;  // In host memory. Optional, but a GPU cannot use cuDNN without them.

  bool describes(ConstTensor qkv) const {
    return op::has_form(slots, DType::kI32, qkv.rows()) && op::is_like(indices, slots) &&
           (!host_slots || op::mirrors(host_slots, slots));
  }
};

namespace op {

// DMC's choice, for each token and key head, between starting a run and joining the last one. A run
// takes one entry of the cache. The last channels of the key and the query decide, before Rotary:
//
//   joins  = it is not its sequence's first token, and the key's channel > offset
//   weight = sigmoid(the mean of the group's query channels + offset) + kMinWeight
//
// Those channels are cleared, and the key and value become the weighted means of the run so far.
struct MergeRuns {
  Heads heads;
  Dmc dmc;
  TokenSlots token_slots;
  Tensor qkv;              // [tokens, qkv_width], in place
  Tensor cache_positions;  // [tokens, key heads] int32: the cache entry of each token's run.
  // The state that is carried from pass to pass. A sequence's first token resets both tensors.
  Tensor counts;  // [slots · key heads, 2] int32: the entries, and the tokens in the last run.
  Tensor rings;  // [slots · key heads · ring_rows, 2·head size + 1] fp32: weight · (key, value, 1)

  static constexpr std::string_view kName = "MergeRuns";
  Operands operands() const {
    return {input(token_slots.slots),
            input(token_slots.indices),
            in_place(qkv),
            output(cache_positions),
            scratch(counts),
            scratch(rings)};
  }
  void check() const {
    MEGALITH_CHECK(holds_heads(qkv, heads) && token_slots.describes(qkv));
    MEGALITH_CHECK(has_form(cache_positions, DType::kI32, {qkv.rows(), heads.kv}));
    MEGALITH_CHECK(has_form(counts, DType::kI32, {counts.rows(), 2}) &&
                   counts.rows() % heads.kv == 0);
    MEGALITH_CHECK(
        has_form(rings, DType::kF32, {counts.rows() * dmc.ring_rows(), 2 * heads.size + 1}));
  }
};

// Each token attends to the cache entries before its own entry, and to its own key and value. These
// are then stored in its entry, unless a later token has the same entry. The pages must be
// allocated already.
struct CachedAttention {
  Heads heads;
  int64_t window = 0;
  TokenSlots token_slots;
  // Each token's cache entry, from MergeRuns. If given, the last channel of each key is cleared
  // first. If absent, a token's entry is its index.
  ConstTensor cache_positions;
  Tensor qkv;  // [tokens, qkv_width]
  PagedCache cache;
  Tensor out;          // [tokens, query_width]
  float soft_cap = 0;  // As in Attention.
  ConstTensor sinks;   // As in AttentionSinks. Optional.

  static constexpr std::string_view kName = "CachedAttention";
  Operands operands() const {
    return {input(token_slots.slots),
            input(token_slots.indices),
            input(cache_positions),
            cache_positions ? in_place(qkv) : input(qkv),
            input(cache.table).moving(0),
            scratch(cache.pool),
            input(sinks),
            output(out)};
  }
  void check() const {
    const auto& [pool, table, max_pages, first_head] = cache;
    MEGALITH_CHECK(holds_heads(qkv, heads) && token_slots.describes(qkv));
    MEGALITH_CHECK(!cache_positions ||
                   (has_form(cache_positions, DType::kI32, {qkv.rows(), heads.kv}) && window == 0));
    MEGALITH_CHECK(has_form(pool, qkv.type(), {pool.rows(), heads.size}));
    MEGALITH_CHECK(has_form(table, DType::kI32, table.shape()) &&
                   first_head + heads.kv <= table.columns());
    MEGALITH_CHECK(!sinks || has_form(sinks, qkv.type(), heads.query));
    MEGALITH_CHECK(max_pages > 0 && table.rows() % max_pages == 0);
    MEGALITH_CHECK(has_form(out, qkv.type(), {qkv.rows(), heads.query_width()}));
  }
};

}  // namespace op
}  // namespace megalith
