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
  // If not 0, a promise that each head of the values and of d_out is zero from this channel on.
  int64_t value_size = 0;
  // [tokens, key heads] fp32, added to a key's scaled scores with every later query. Optional.
  ConstTensor key_bias;

  static constexpr std::string_view kName = "Attention";
  Operands operands() const {
    return {input(qkv),          input(attention_mask.first_key),
            input(dropout.step), input(key_bias),
            output(out),         output(log_sums)};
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
    MEGALITH_CHECK(!key_bias ||
                   (has_form(key_bias, DType::kF32, {tokens, heads.kv}) && soft_cap == 0));
  }
};

struct AttentionBackward {
  Attention forward;  // As it was run; its outputs are only read.
  ConstTensor d_out;
  Tensor d_qkv;
  Tensor d_key_bias;  // If there is such a bias.

  static constexpr std::string_view kName = "AttentionBackward";
  Operands operands() const {
    return {input(forward.qkv),
            input(forward.attention_mask.first_key),
            input(forward.dropout.step),
            input(forward.out),
            input(forward.log_sums),
            input(forward.key_bias),
            input(d_out),
            output(d_qkv),
            output(d_key_bias)};
  }
  double flops() const { return 2 * forward.flops(); }  // Recomputing the scores is not counted.
  void check() const {
    forward.check();
    MEGALITH_CHECK(is_like(d_out, forward.out) && is_like(d_qkv, forward.qkv));
    MEGALITH_CHECK(forward.key_bias ? is_like(d_key_bias, forward.key_bias) : !d_key_bias);
  }
};

// Adds exp(sink) to the denominator of each head's softmax, as gpt-oss does, by correcting the
// outputs of an Attention that has run. AttentionBackward is then right for the corrected ones.
struct AttentionSinks {
  Attention attention;
  ConstTensor sinks;  // [query heads]

  static constexpr std::string_view kName = "AttentionSinks";
  Operands operands() const {
    return {input(sinks), in_place(attention.out), in_place(attention.log_sums)};
  }
  void check() const {
    attention.check();
    MEGALITH_CHECK(has_form(sinks, attention.out.type(), attention.heads.query));
  }
};

struct AttentionSinksBackward {
  AttentionSinks forward;  // As it was run; its outputs are only read.
  ConstTensor d_out;
  Tensor d_sinks;  // [tokens, query heads] fp32: each token's term.

  static constexpr std::string_view kName = "AttentionSinksBackward";
  Operands operands() const {
    return {input(forward.sinks), input(forward.attention.out), input(forward.attention.log_sums),
            input(d_out), output(d_sinks)};
  }
  void check() const {
    forward.check();
    MEGALITH_CHECK(is_like(d_out, forward.attention.out));
    MEGALITH_CHECK(has_form(d_sinks, DType::kF32, {d_out.rows(), forward.sinks.size()}));
  }
};

// Makes ordinary heads from the parts of latent attention. Their rotary channels come first, in the
// order that Rotary takes. Every key gets the one rotary part, and zeros follow each value.
struct JoinLatentHeads {
  LatentHead head;
  float query_factor = 1;
  Tensor queries;         // [tokens, heads · (plain + rotary)]
  Tensor keys_values;     // [tokens, heads · (plain + value)]
  Tensor rotary_key;      // [tokens, rotary]
  Tensor qkv;             // [tokens, 3 · heads · (plain + rotary)]
  bool backward = false;  // Makes the gradients of the parts from that of qkv.

  constexpr int64_t heads() const { return queries.columns() / head.size(); }

  static constexpr std::string_view kName = "JoinLatentHeads";
  Operands operands() const {
    if (backward) return {output(queries), output(keys_values), output(rotary_key), input(qkv)};
    return {input(queries), input(keys_values), input(rotary_key), output(qkv)};
  }
  void check() const {
    const int64_t tokens = qkv.rows();
    MEGALITH_CHECK(holds_heads(qkv, {heads(), heads(), head.size()}) && head.value <= head.size());
    MEGALITH_CHECK(has_form(queries, qkv.type(), {tokens, heads() * head.size()}));
    MEGALITH_CHECK(
        has_form(keys_values, qkv.type(), {tokens, heads() * (head.plain + head.value)}));
    MEGALITH_CHECK(has_form(rotary_key, qkv.type(), {tokens, head.rotary}) && head.rotary % 2 == 0);
  }
};

}  // namespace op
}  // namespace megalith
