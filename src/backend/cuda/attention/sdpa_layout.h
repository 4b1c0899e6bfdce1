// Describes scaled dot-product attention for cuDNN, as plain values from pure functions. Tests hand
// the same values to slow reference loops, which need no GPU.
#pragma once

#include <array>
#include <compare>
#include <map>
#include <optional>

#include "backend/ops.h"
#include "tensor/arena.h"

namespace megalith::cuda {

// What decides which graphs cuDNN has.
struct GpuProperties {
  int sm = 0;     // 90 for an H100.
  int cudnn = 0;  // 91900 for 9.19.0.

  bool is_hopper() const { return sm / 10 == 9; }
  bool is_blackwell() const { return sm / 10 == 10; }  // The B200. RTX GPUs are sm_120.
  // The others all get the kernels that were written for Ampere.
  bool has_own_kernels() const { return is_hopper() || is_blackwell(); }
};

// How a query is told which keys it sees, beyond causality and a window.
enum class SdpaForm {
  kDense,   // Every row is one sequence.
  kMasked,  // The same, with a bias that hides other documents.
  kRagged,  // Every document is a sequence, with its own offset and length.
  kPaged,   // The keys are a cache's.
};

// The backward passes differ in how they add up a query's gradient over the tiles of keys.
enum class SdpaPass {
  kForward,
  kAnyOrder,    // Nondeterministic, with atomics.
  kKeptScores,  // Deterministic. Stores the scores' gradients, in memory quadratic in the length.
  kOrdered,     // Deterministic, in linear memory.
};

// clang-format off
enum SdpaOperand {
  kQ = 1, kK, kV, kOut, kLogSums, kDQ, kDK, kDV, kDOut, kBias,
  kQueryLengths, kKeyLengths, kKeyPages, kValuePages,                          // int32
  kSeed, kSeedOffset, kQkvOffsets, kOutOffsets, kDKOffsets, kLogSumOffsets,    // int64
};
// clang-format on

// Sizes are (sequence, head, token, channel). Strides and offsets count elements.
struct Strided {
  std::array<int64_t, 4> sizes, strides;
  std::optional<SdpaOperand> offsets;  // Where each sequence starts, in place of strides[0].

  auto operator<=>(const Strided&) const = default;
};

// Causal attention. With page tables, the queries are the last tokens of their sequences.
struct SdpaGraph {
  SdpaPass pass;
  DType type;
  float scale;
  int64_t window;  // Keys seen, the query's own included. 0: all.
  float dropout = 0;
  int64_t ragged_tokens = 0;  // The most in all sequences together.
  std::map<SdpaOperand, Strided> operands;

  bool has(SdpaOperand operand) const { return operands.contains(operand); }
  auto operator<=>(const SdpaGraph&) const = default;
};

struct Sdpa {
  SdpaGraph graph;
  std::map<SdpaOperand, Tensor> data;
};

// A graph has a fixed number of sequences, so that one plan serves a whole run. Spare ones are
// empty, and what does not fit goes into a further call.
inline constexpr int kMaxSequences = 128;

// cuDNN has kernels for DeepSeek's heads, which leave the zeros after each value unwritten.
inline bool skips_value_padding(const op::Attention& op) {
  return op.heads.size == 192 && op.value_size == 128;
}

// Q, K and V are read from the fused rows, with no copy. What the operation has no tensor for is
// taken from the arena, and is the caller's to fill. A forward pass has no d_out or d_qkv.
Sdpa describe_sdpa(const op::AttentionBackward& op, SdpaForm form, SdpaPass pass, GpuProperties gpu,
                   Arena& arena);

// A prompt is split into chunks of up to 128 queries, and a new token is a chunk of one. Each key
// head of a chunk is a sequence to cuDNN, since each has pages of its own.
enum class Chunks { kOfPrompts, kOfOneToken };
Sdpa describe_sdpa(const op::CachedAttention& op, Chunks chunks, Arena& arena);

}  // namespace megalith::cuda
