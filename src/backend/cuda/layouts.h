// What cuDNN is told, as plain values from pure functions. Tests hand the same values
// to slow reference loops, which needs no GPU.
#pragma once

#include <array>
#include <compare>

#include "backend/ops.h"

namespace megalith::cuda {

// Sizes are (sequence, head, token, channel). Strides count elements.
struct StridedHeads {
  std::array<int64_t, 4> sizes, strides;

  auto operator<=>(const StridedHeads&) const = default;
};

// Causal attention. A gradient has the layout of its tensor, and values that of the keys.
struct SdpaLayout {
  DType type;
  StridedHeads queries, keys, out, log_sums;
  float scale;
  int64_t window;  // Keys seen, the query's own included. 0: all.
  float dropout;

  auto operator<=>(const SdpaLayout&) const = default;
};

struct Sdpa {
  SdpaLayout layout;
  void *queries, *keys, *values, *out, *log_sums;
  void *d_queries = nullptr, *d_keys = nullptr, *d_values = nullptr, *d_out = nullptr;
  int64_t seed;  // cuDNN draws its own dropout from this.
};

// Straight from the fused qkv rows, with no copy.
Sdpa describe_sdpa(const op::Attention& op);
Sdpa describe_sdpa(const op::AttentionBackward& op);

}  // namespace megalith::cuda
