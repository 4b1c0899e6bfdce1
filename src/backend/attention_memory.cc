#include "backend/attention_memory.h"

#include "backend/attention_tiles.h"

namespace megalith {
namespace {

AttentionMemory needs_of(const op::Attention& op) {
  const int64_t tiles = TileBuffers::bytes(op, /*backward=*/true);
  if (op.qkv.type() == DType::kF32 || op.heads.size % 8 != 0 || op.soft_cap > 0 || op.key_bias)
    return {tiles, tiles, tiles};

  const int64_t length = round_up(op.attention_mask.sequence_length, 128);
  const int64_t tokens = op.qkv.rows() / op.attention_mask.sequence_length * length;
  const int64_t queries = tokens * op.heads.query;
  constexpr int64_t kSmallThings = 1 << 20;
  // The gradients of Q, K and V for every query head, in fp32, and a few numbers for each query.
  const int64_t sums = queries * (3 * round_up(op.heads.size, 64) + 4) * 4 + kSmallThings;
  AttentionMemory needs{tiles, sums, sums + 2 * queries * length};
  if (op.attention_mask.first_key) {
    needs.any_order = 4 * sums + op.qkv.bytes();  // Four documents a row, each taken as whole.
    needs.repeatable =
        std::max(needs.any_order, needs.repeatable + 2 * tokens * length);  // A mask.
  }
  if (op.heads.size <= 128) return needs;
  return {tiles, std::max(needs.any_order, tiles), std::max(needs.repeatable, tiles)};
}

}  // namespace

void AttentionMemory::cover(const op::AttentionBackward& op) {
  const AttentionMemory needs = needs_of(op.forward);
  *this = {std::max(tiles, needs.tiles), std::max(any_order, needs.any_order),
           std::max(repeatable, needs.repeatable)};
}

}  // namespace megalith
