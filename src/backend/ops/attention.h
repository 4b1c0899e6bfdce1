// Causal attention over whole sequences, as in training.
#pragma once

#include "backend/ops/dropout.h"

namespace megalith {

// The attention mask: each token attends to itself and to earlier tokens of its sequence, within
// these bounds. A token's first key is either itself, if it starts a document, or the first key of
// the token before it.
struct AttentionMask {
  int64_t sequence_length = 0;  // The rows are whole sequences of this length.
  ConstTensor first_key;        // [tokens] int32, counted from the sequence's start. Optional.
  int64_t window = 0;           // The most keys that a token sees, itself included. 0: no limit.
  // A copy of first_key in host memory, so that a GPU's work can be divided without a
  // synchronisation.
  ConstTensor host_first_key;
};

// The earliest key that `query` sees through a sliding window. Returns 0 if there is no window.
constexpr int64_t window_start(int64_t query, int64_t window) {
  return window > 0 && query >= window ? query - window + 1 : 0;
}

namespace op {

// out = dropout(softmax(q·kᵀ / sqrt(head size)))·v over the visible keys.
struct Attention {
  Heads heads;
  AttentionMask attention_mask;
  Dropout dropout;
  ConstTensor qkv;     // [tokens, qkv_width]
  Tensor out;          // [tokens, query_width]
  Tensor log_sums;     // [sequences · query heads, sequence length] fp32: each log-sum-exp.
  float soft_cap = 0;  // If not 0, the scaled scores go through an op::SoftCap.

  static constexpr std::string_view kName = "Attention";
  Operands operands() const {
    return {input(qkv), input(attention_mask.first_key), input(dropout.step), output(out),
            output(log_sums)};
  }
  // Two products, at half for being causal. Documents and windows are not subtracted.
  double flops() const { return 2 * double(out.size()) * double(attention_mask.sequence_length); }
  void check() const {
    const int64_t tokens = qkv.rows(), length = attention_mask.sequence_length;
    MEGALITH_CHECK(holds_heads(qkv, heads) && length > 0 && tokens % length == 0);
    MEGALITH_CHECK(!attention_mask.first_key ||
                   has_form(attention_mask.first_key, DType::kI32, tokens));
    MEGALITH_CHECK(mirrors(attention_mask.host_first_key, attention_mask.first_key));
    MEGALITH_CHECK(has_form(out, qkv.type(), {tokens, heads.query_width()}) && dropout.is_valid());
    MEGALITH_CHECK(has_form(log_sums, DType::kF32, {tokens / length * heads.query, length}));
  }
};

struct AttentionBackward {
  Attention forward;  // As it was run; its outputs are only read.
  ConstTensor d_out;
  Tensor d_qkv;

  static constexpr std::string_view kName = "AttentionBackward";
  Operands operands() const {
    return {input(forward.qkv),
            input(forward.attention_mask.first_key),
            input(forward.dropout.step),
            input(forward.out),
            input(forward.log_sums),
            input(d_out),
            output(d_qkv)};
  }
  double flops() const { return 2 * forward.flops(); }  // Recomputing the scores is not counted.
  void check() const {
    forward.check();
    MEGALITH_CHECK(is_like(d_out, forward.out) && is_like(d_qkv, forward.qkv));
  }
};

}  // namespace op
}  // namespace megalith
