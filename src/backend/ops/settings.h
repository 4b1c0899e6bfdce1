// The settings of operations that models and flags also name. None holds a tensor.
#pragma once

#include <cstdint>

namespace megalith {

enum class NormKind { kLayer, kRms };
enum class ActivationKind {
  kGeluTanh,
  kGeluErf,
  kSwiglu,
  kGeglu
};  // GeGLU's GELU is the tanh form.
constexpr bool is_gated(ActivationKind kind) {
  return kind == ActivationKind::kSwiglu || kind == ActivationKind::kGeglu;
}

// A token's row of `qkv` holds all its query heads, then its key heads, then its value heads.
struct Heads {
  int64_t query = 0;
  int64_t kv = 0;  // Query head h attends with key and value head h / group().
  int64_t size = 0;

  constexpr int64_t group() const { return query / kv; }
  constexpr int64_t query_width() const { return query * size; }
  constexpr int64_t kv_width() const { return kv * size; }
  constexpr int64_t qkv_width() const { return (query + 2 * kv) * size; }
  bool operator==(const Heads&) const = default;
};

// How a router's logits become the weights of the experts that a token has chosen.
struct Scoring {
  bool is_sigmoid = false;  // Otherwise the scores are a softmax over all the experts.
  bool normalises = true;   // The chosen scores are divided by their sum.
  float factor = 1;         // It then multiplies them.
  // If there are groups, the experts form that many equal runs. A token chooses among those of the
  // `top_groups` groups whose best `group_best` scores have the largest sums.
  int64_t groups = 0, top_groups = 0, group_best = 0;
  static constexpr int64_t kMostGroups = 64;

  bool operator==(const Scoring&) const = default;
};

// gpt-oss's SwiGLU, if `limit` is not 0: g · sigmoid(alpha · g) · (u + 1), where g is the gate up
// to the limit, and u is the other branch within ±limit.
struct ClampedSwiglu {
  float limit = 0, alpha = 1;

  constexpr explicit operator bool() const { return limit > 0; }
  bool operator==(const ClampedSwiglu&) const = default;
};

// The channels of a head of multi-head latent attention. Its queries and keys have a plain part and
// then a rotary one, and its values are no wider than both.
struct LatentHead {
  int64_t plain = 0, rotary = 0, value = 0;
  bool pairs_are_adjacent = true;  // Otherwise they are half the rotary part apart.

  constexpr int64_t size() const { return plain + rotary; }
  bool operator==(const LatentHead&) const = default;
};

// Dynamic Memory Compression (Nawrot et al., 2024), as its authors' code has it.
struct Dmc {
  static constexpr float kMinWeight = 0x1p-7F;

  float offset = 5;
  int64_t window = 12;  // How many of a run's newest tokens enter its mean. 0: all.

  constexpr int64_t ring_rows() const { return window > 0 ? window : 1; }
};

// One of bitsandbytes' 4-bit formats. We quantise only to the default one, which is QLoRA's.
struct FourBitFormat {
  bool is_fp4 = false;       // Otherwise it is NF4.
  bool double_quant = true;  // Whether the blocks' scales are quantised in their turn.

  bool operator==(const FourBitFormat&) const = default;
};

// How the next token is chosen. These apply in this order, and mean what they do in transformers.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0.8;  // 0 is greedy.
  int64_t top_k = 0;         // 0: all. Those that tie with the kth stay too.
  double top_p = 1;          // Of tokens that tie, the lower ids stay.

  // The score of a token that is in the text already.
  constexpr float penalised(float logit) const {
    return float(logit < 0 ? logit * repetition_penalty : logit / repetition_penalty);
  }
  bool operator==(const Sampling&) const = default;
};

}  // namespace megalith
