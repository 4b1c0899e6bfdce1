// Dynamic Memory Compression as it is trained. Nothing is removed: every token keeps the mean of
// its run so far, and attention's key bias hides the means that a later token would overwrite.
#pragma once

#include "backend/ops/dropout.h"

namespace megalith::op {

// Multiplies the last channel of each query and key head, which DMC takes for its logits.
struct ScaleLastChannel {
  Heads heads;
  Tensor qkv;          // [tokens, qkv_width], in place
  ConstTensor factor;  // [1] fp32. If it is absent, the channels are cleared.

  static constexpr std::string_view kName = "ScaleLastChannel";
  Operands operands() const { return {in_place(qkv).moving(0), input(factor)}; }
  void check() const { MEGALITH_CHECK(holds_heads(qkv, heads) && (!factor || is_scalar(factor))); }
};

// MergeRuns with soft decisions. For each token t and key head, with c the offset:
//
//   z = (the key's last channel - c + logistic noise) / temperature        α = sigmoid(z)
//   w = sigmoid(the mean of the group's last query channels + c) + kMinWeight
//   share[t, j] ∝ w[j] · α[j+1] ··· α[t], over the `window` tokens j up to t
//
// A document's first token has α = 0. Without noise α is 0 or 1, as in generation.
struct SoftMerge {
  enum Gate { kDecision, kImportance, kJoins, kGates };  // z, w's logit, and generation's choice.
  // Of a token's key heads: those with z > 0, those that generation would merge, and all.
  enum Tally { kMerged, kMergedInGeneration, kDecisions, kTallies };
  static constexpr float kCertain = 5e4;  // The size of a z that leaves no doubt.

  Heads heads;
  Dmc dmc;
  float temperature = 1;
  // Only its position and key are used, and first_head counts key heads. Without a step there is no
  // noise.
  Dropout noise;
  int64_t sequence_length = 0;
  ConstTensor first_key;  // As in AttentionMask. Optional.
  ConstTensor counted;    // [tokens] fp32: 1, or 0 for padding.
  ConstTensor qkv;        // [tokens, qkv_width]
  Tensor merged;          // The same with the means, and with the last channels cleared.
  Tensor gates;           // [tokens · key heads, kGates] fp32, as are the rest.
  Tensor shares;          // [tokens · key heads, window], from the token itself backwards.
  Tensor key_bias;        // [tokens, key heads]: log(1 - the next token's α).
  Tensor tallies;         // [tokens, kTallies]

  static constexpr std::string_view kName = "SoftMerge";
  Operands operands() const {
    return {input(noise.step), input(first_key), input(counted),   input(qkv),     output(merged),
            scratch(gates),    output(shares),   output(key_bias), output(tallies)};
  }
  void check() const {
    const int64_t tokens = qkv.rows(), all = tokens * heads.kv;
    MEGALITH_CHECK(holds_heads(qkv, heads) && is_like(merged, qkv) && noise.is_valid());
    MEGALITH_CHECK(sequence_length > 0 && tokens % sequence_length == 0 && dmc.window > 0);
    MEGALITH_CHECK(!first_key || has_form(first_key, DType::kI32, tokens));
    MEGALITH_CHECK(has_form(counted, DType::kF32, tokens) &&
                   has_form(gates, DType::kF32, {all, kGates}));
    MEGALITH_CHECK(has_form(shares, DType::kF32, {all, dmc.window}));
    MEGALITH_CHECK(has_form(key_bias, DType::kF32, {tokens, heads.kv}));
    MEGALITH_CHECK(has_form(tallies, DType::kF32, {tokens, kTallies}));
  }
};

// It adds the gradient of the compression loss, weight · max(0, target - f), where f is the share
// of a sequence's decisions in all layers that merged. Each decision passes on the gradient of its
// α.
struct SoftMergeBackward {
  SoftMerge forward;  // As it was run; its outputs are only read.
  ConstTensor d_merged, d_key_bias;
  ConstTensor counts;          // [layers, sequences · kTallies] fp32: the sums of the tallies.
  int64_t first_sequence = 0;  // This pass's, among those.
  ConstTensor target, weight, loss_scale;  // [1] fp32
  Tensor terms;                            // [tokens · key heads, window] fp32
  Tensor d_qkv;

  static constexpr std::string_view kName = "SoftMergeBackward";
  Operands operands() const {
    return {input(forward.counted), input(forward.qkv), input(forward.gates), input(forward.shares),
            input(d_merged),        input(d_key_bias),  input(counts),        input(target),
            input(weight),          input(loss_scale),  scratch(terms),       output(d_qkv)};
  }
  void check() const {
    forward.check();
    const int64_t end = first_sequence + d_qkv.rows() / forward.sequence_length;
    MEGALITH_CHECK(is_like(d_merged, forward.qkv) && is_like(d_qkv, forward.qkv));
    MEGALITH_CHECK(is_like(d_key_bias, forward.key_bias) && is_like(terms, forward.shares));
    MEGALITH_CHECK(has_form(counts, DType::kF32, counts.shape()) &&
                   end * SoftMerge::kTallies <= counts.columns());
    MEGALITH_CHECK(is_scalar(target) && is_scalar(weight) && is_scalar(loss_scale));
  }
};

}  // namespace megalith::op
