// The kernels of ops/dmc.h, in the form of by_element.h. Most runs are short, so a loop over a
// window ends at its first share of 0.
#pragma once

#include "backend/ops/dmc.h"
#include "backend/routing.h"

namespace megalith::soft_merge {

using routing::row_of;
using routing::sigmoid;
using Merge = op::SoftMerge;

// A key head's row of gates, shares or terms.
MEGALITH_HOST_DEVICE inline float* of_head(const Merge& op, ConstTensor all, int64_t token,
                                           int64_t head) {
  return row_of<float>(all, token * op.heads.kv + head);
}

// What a column of qkv belongs to.
struct Column {
  MEGALITH_HOST_DEVICE Column(Heads heads, int64_t column)
      : is_query(column < heads.query_width()),
        is_logit(column < heads.query_width() + heads.kv_width() && (column + 1) % heads.size == 0),
        head(is_query ? column / heads.size / heads.group()
                      : (column / heads.size - heads.query) % heads.kv) {}

  bool is_query, is_logit;
  int64_t head;  // Among the key heads.
};

// Over [tokens, query and key heads].
struct LastChannels {
  op::ScaleLastChannel op;

  Shape extent() const { return {op.qkv.rows(), op.heads.query + op.heads.kv}; }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const Row row(op.qkv, token);
    const int64_t last = (head + 1) * op.heads.size - 1;
    row.set_at(last, op.factor ? *row_of<float>(op.factor) * row.at(last) : 0);
  }
};

// Over [tokens, key heads], as is the next.
struct Gates {
  Merge op;

  Shape extent() const { return op.key_bias.shape(); }
  MEGALITH_HOST_DEVICE float noise(int64_t token, int64_t head) const {
    RandomKey key = op.noise.key;
    key.step += *row_of<uint32_t>(op.noise.step);
    // Attention's dropout has the same site, and never reaches this block.
    const float u =
        uniform(draw(key, ~0U, op.noise.first_token + token, op.noise.first_head + head)[0]);
    return logf(u / (1 - u));
  }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const Heads heads = op.heads;
    const Row row(op.qkv, token);
    const int64_t start = op.first_key ? row_of<int32_t>(op.first_key)[token] : 0;
    const bool is_first = token % op.sequence_length == start;
    const float margin = row.at((heads.query + head + 1) * heads.size - 1) - op.dmc.offset;
    const bool joins = !is_first && margin > 0;
    float sum = 0;
    for (int64_t h = 1; h <= heads.group(); ++h)
      sum += row.at((head * heads.group() + h) * heads.size - 1);

    float* gates = of_head(op, op.gates, token, head);
    gates[Merge::kDecision] = op.noise.step && !is_first
                                  ? (margin + noise(token, head)) / op.temperature
                              : joins ? Merge::kCertain
                                      : -Merge::kCertain;
    gates[Merge::kImportance] = sum / float(heads.group()) + op.dmc.offset;
    gates[Merge::kJoins] = joins ? 1 : 0;
  }
};

struct Shares {
  Merge op;

  Shape extent() const { return op.key_bias.shape(); }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    constexpr float kNegligible = 0x1p-50F;
    float* shares = of_head(op, op.shares, token, head);
    float linked = 1, total = 0;  // `linked` is the product of the αs so far.
    for (int64_t age = 0; age < op.dmc.window; ++age) {
      shares[age] = 0;
      if (linked < kNegligible || age > token % op.sequence_length) continue;
      const float* gates = of_head(op, op.gates, token - age, head);
      total += shares[age] = linked * (sigmoid(gates[Merge::kImportance]) + Dmc::kMinWeight);
      linked *= sigmoid(gates[Merge::kDecision]);
    }
    // The zeros must stay even if the total is NaN, since they keep later loops within the tensors.
    for (int64_t age = 0; age < op.dmc.window && shares[age] != 0; ++age) shares[age] /= total;

    const float next = token + 1 < op.qkv.rows()
                           ? of_head(op, op.gates, token + 1, head)[Merge::kDecision]
                           : -Merge::kCertain;
    row_of<float>(op.key_bias, token)[head] = -fmaxf(next, 0) - log1pf(expf(-fabsf(next)));
  }
};

// Over [tokens, kTallies].
struct Tallies {
  Merge op;

  Shape extent() const { return op.tallies.shape(); }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t kind) const {
    float count = 0;
    for (int64_t head = 0; head < op.heads.kv; ++head) {
      const float* gates = of_head(op, op.gates, token, head);
      if (kind == Merge::kDecisions ||
          gates[kind == Merge::kMerged ? Merge::kDecision : Merge::kJoins] > 0)
        ++count;
    }
    row_of<float>(op.tallies, token)[kind] = count * row_of<float>(op.counted)[token];
  }
};

// Over [tokens, qkv_width].
struct Means {
  Merge op;

  Shape extent() const { return op.qkv.shape(); }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t column) const {
    const Column place(op.heads, column);
    const Row out(op.merged, token);
    if (place.is_logit) return out.set_at(column, 0);
    if (place.is_query) return out.set_at(column, Row(op.qkv, token).at(column));
    const float* shares = of_head(op, op.shares, token, place.head);
    float mean = 0;
    for (int64_t age = 0; age < op.dmc.window && shares[age] != 0; ++age)
      mean += shares[age] * Row(op.qkv, token - age).at(column);
    out.set_at(column, mean);
  }
};

// Over [tokens, key heads]. With g the gradient of a token's means and x a key and its value, a
// term is share[t, j] · g·(x[j] - the mean): the gradient of that share's logarithm before it is
// normalised.
struct Terms {
  op::SoftMergeBackward op;

  Shape extent() const { return op.d_key_bias.shape(); }
  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const Merge& merge = op.forward;
    const int64_t size = merge.heads.size, key = (merge.heads.query + head) * size,
                  value = key + merge.heads.kv_width();
    const float* shares = of_head(merge, merge.shares, token, head);
    float* terms = of_head(merge, op.terms, token, head);
    const Row g(op.d_merged, token), own(merge.qkv, token);
    float of_mean = 0;
    for (int64_t age = 0; age < merge.dmc.window; ++age) {
      terms[age] = 0;
      if (age == 0 || shares[age] == 0) continue;
      // Measured from the token's own x, so that nothing cancels where that is nearly the mean.
      const Row x(merge.qkv, token - age);
      float dot = 0;
      for (int64_t c = key; c < key + size - 1; ++c) dot += g.at(c) * (x.at(c) - own.at(c));
      for (int64_t c = value; c < value + size; ++c) dot += g.at(c) * (x.at(c) - own.at(c));
      terms[age] = dot;
      of_mean += shares[age] * dot;
    }
    for (int64_t age = 0; age < merge.dmc.window; ++age)
      terms[age] = shares[age] * (terms[age] - of_mean);
  }
};

// Over [tokens, qkv_width].
struct Gradients {
  op::SoftMergeBackward op;

  Shape extent() const { return op.d_qkv.shape(); }

  // The sum of term(age) over the later tokens whose means this one enters, and itself at age 0.
  template <typename Term>
  MEGALITH_HOST_DEVICE float over_its_means(int64_t token, int64_t head, const Term& term) const {
    const Merge& merge = op.forward;
    float sum = 0;
    for (int64_t age = 0; age < merge.dmc.window && token + age < op.d_qkv.rows(); ++age) {
      const float share = of_head(merge, merge.shares, token + age, head)[age];
      if (share == 0) break;
      sum += term(age, share, of_head(merge, op.terms, token + age, head));
    }
    return sum;
  }

  // The compression loss's gradient of a token's α.
  MEGALITH_HOST_DEVICE float of_compression(int64_t token) const {
    const int64_t at = (op.first_sequence + token / op.forward.sequence_length) * Merge::kTallies;
    double merged = 0, decisions = 0;
    for (int64_t layer = 0; layer < op.counts.rows(); ++layer) {
      merged += row_of<float>(op.counts, layer)[at + Merge::kMerged];
      decisions += row_of<float>(op.counts, layer)[at + Merge::kDecisions];
    }
    if (merged >= decisions * *row_of<float>(op.target)) return 0;
    return -*row_of<float>(op.weight) * *row_of<float>(op.loss_scale) *
           row_of<float>(op.forward.counted)[token] / float(decisions);
  }

  MEGALITH_HOST_DEVICE float of_decision(int64_t token, int64_t head) const {
    const Merge& merge = op.forward;
    const float z = of_head(merge, merge.gates, token, head)[Merge::kDecision], alpha = sigmoid(z);
    if (alpha == 0) return 0;
    // α is a factor in the shares of all earlier tokens.
    const float of_earlier =
        over_its_means(token, head, [&](int64_t age, float, const float* terms) {
          float sum = 0;
          for (int64_t older = age + 1; older < merge.dmc.window; ++older) sum += terms[older];
          return sum;
        });
    const float of_mask = row_of<float>(op.d_key_bias, token - 1)[head];
    return (sigmoid(-z) * (of_earlier + alpha * of_compression(token)) - alpha * of_mask) /
           merge.temperature;
  }

  MEGALITH_HOST_DEVICE float of_importance(int64_t token, int64_t head) const {
    const float logit = of_head(op.forward, op.forward.gates, token, head)[Merge::kImportance];
    const float of_log_weight = over_its_means(
        token, head, [](int64_t age, float, const float* terms) { return terms[age]; });
    return of_log_weight / (sigmoid(logit) + Dmc::kMinWeight) * sigmoid(logit) * sigmoid(-logit) /
           float(op.forward.heads.group());
  }

  template <typename Row>
  MEGALITH_HOST_DEVICE void compute(int64_t token, int64_t column) const {
    const Column place(op.forward.heads, column);
    const Row out(op.d_qkv, token);
    if (place.is_logit)
      return out.set_at(column, place.is_query ? of_importance(token, place.head)
                                               : of_decision(token, place.head));
    if (place.is_query) return out.set_at(column, Row(op.d_merged, token).at(column));
    out.set_at(column,
               over_its_means(token, place.head, [&](int64_t age, float share, const float*) {
                 return share * Row(op.d_merged, token + age).at(column);
               }));
  }
};

}  // namespace megalith::soft_merge
