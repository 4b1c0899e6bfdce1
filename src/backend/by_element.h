// Operations that move too few numbers to need vectors. Each is a function of a row and a column,
// which both back ends run. `Row` is the back end's view of a row, with at() and set_at().
#pragma once

#include "backend/ops/attention.h"
#include "backend/routing.h"

namespace megalith::by_element {

using routing::row_of;

// Over [tokens, query heads].
struct Sinks {
  op::AttentionSinks op;

  Shape extent() const { return {op.attention.out.rows(), op.sinks.size()}; }
  MEGALITH_HOST_DEVICE float& log_sum(int64_t token, int64_t head) const {
    const int64_t length = op.attention.attention_mask.sequence_length;
    return row_of<float>(op.attention.log_sums,
                         token / length * op.sinks.size() + head)[token % length];
  }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const int64_t size = op.attention.heads.size;
    const float before = log_sum(token, head), sink = Row(op.sinks).at(head);
    const float after = fmaxf(before, sink) + log1pf(expf(-fabsf(before - sink)));
    const float kept = routing::sigmoid(before - sink);
    const Row out(op.attention.out, token);
    for (int64_t i = head * size; i < (head + 1) * size; ++i) out.set_at(i, kept * out.at(i));
    log_sum(token, head) = after;
  }
};

struct SinksBackward {
  op::AttentionSinksBackward op;

  Shape extent() const { return op.d_sinks.shape(); }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const int64_t size = op.forward.attention.heads.size;
    const Row out(op.forward.attention.out, token), d_out(op.d_out, token);
    float sum = 0;
    for (int64_t i = head * size; i < (head + 1) * size; ++i) sum += out.at(i) * d_out.at(i);
    const float sink = Row(op.forward.sinks).at(head);
    row_of<float>(op.d_sinks, token)[head] =
        -expf(sink - Sinks{op.forward}.log_sum(token, head)) * sum;
  }
};

// Over [tokens · heads, head size]: a channel of a query, a key and a value.
struct LatentHeads {
  op::JoinLatentHeads op;

  Shape extent() const { return {op.qkv.rows() * op.heads(), op.head.size()}; }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t index, int64_t channel) const {
    const LatentHead& head = op.head;
    const int64_t heads = op.heads(), token = index / heads, h = index % heads;
    const int64_t width = op.queries.columns(), pairs = head.rotary / 2;
    const bool turns = channel < head.rotary;
    const int64_t place = !turns                     ? channel - head.rotary
                          : !head.pairs_are_adjacent ? channel
                          : channel < pairs          ? 2 * channel
                                                     : 2 * (channel - pairs) + 1;
    const Row qkv(op.qkv, token), keys_values(op.keys_values, token), key(op.rotary_key, token);
    const int64_t joined = h * head.size() + channel, own = h * (head.plain + head.value);
    const auto move = [&](Row part, int64_t at, int64_t in_qkv, float factor) {
      op.backward ? part.set_at(at, factor * qkv.at(in_qkv))
                  : qkv.set_at(in_qkv, factor * part.at(at));
    };

    move(Row(op.queries, token), h * head.size() + (turns ? head.plain : 0) + place, joined,
         op.query_factor);
    if (!turns || !op.backward) {
      move(turns ? key : keys_values, turns ? place : own + place, width + joined, 1);
    } else if (h == 0) {
      float sum = 0;
      for (int64_t at = channel; at < width; at += head.size()) sum += qkv.at(width + at);
      key.set_at(place, sum);
    }
    if (channel < head.value) {
      move(keys_values, own + head.plain + channel, 2 * width + joined, 1);
    } else if (!op.backward) {
      qkv.set_at(2 * width + joined, 0);
    }
  }
};

// The index in op.bias of the first bias of a choice's expert.
MEGALITH_HOST_DEVICE inline int64_t first_bias(const op::ExpertBias& op, int64_t choice) {
  return (row_of<const int32_t>(op.order.chosen)[choice] - op.order.first_expert()) *
         op.x.columns();
}

struct Bias {
  op::ExpertBias op;

  Shape extent() const { return op.x.shape(); }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t row, int64_t column) const {
    const routing::SortedRow held(op.order, row);
    if (held.choice < 0) return;
    const Row x(op.x, row);
    const float bias = Row(op.bias).at(first_bias(op, held.choice) + column);
    x.set_at(column, x.at(column) + held.weight_in(op.weights) * bias);
  }
};

// Over [experts, width].
struct BiasGradient {
  op::ExpertBiasBackward op;

  Shape extent() const {
    return {op.d_bias ? op.forward.order.experts() : 0, op.forward.x.columns()};
  }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t expert, int64_t column) const {
    const op::ExpertBias& forward = op.forward;
    const int32_t* offsets = row_of<const int32_t>(forward.order.offsets);
    float sum = 0;
    for (int64_t row = offsets[expert]; row < offsets[expert + 1]; ++row) {
      sum += routing::SortedRow(forward.order, row).weight_in(forward.weights) *
             Row(forward.x, row).at(column);
    }
    row_of<float>(op.d_bias)[expert * forward.x.columns() + column] += sum;
  }
};

// Over [rows, 1].
struct BiasWeightGradient {
  op::ExpertBiasBackward op;

  Shape extent() const { return {op.d_weights ? op.forward.x.rows() : 0, 1}; }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t row, int64_t) const {
    const op::ExpertBias& forward = op.forward;
    const int64_t choice = routing::SortedRow(forward.order, row).choice;
    if (choice < 0) return;
    const Row dx(forward.x, row), bias(forward.bias);
    float sum = 0;
    for (int64_t i = 0, first = first_bias(forward, choice); i < forward.x.columns(); ++i)
      sum += dx.at(i) * bias.at(first + i);
    row_of<float>(op.d_weights)[choice] += sum;
  }
};

}  // namespace megalith::by_element
