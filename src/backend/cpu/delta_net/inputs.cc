// What makes the delta rule's inputs: the short convolution, and the gates.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/delta_net/inputs.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

float value_at(ConstTensor tensor, int64_t index) {
  return hn::GetLane((Row(tensor) + index)[{0, 1}]);
}

// The weight as [lag, channel] in fp32, where lag 0 is the token's own tap. As much room follows.
class Taps {
 public:
  Taps(const op::Convolution& op, KernelContext& context)
      : stride_(round_up(op.x.size, 16)), data_(context.scratch(2 * op.taps() * stride_)) {
    float* stored = data_ + op.taps() * stride_;
    copy_row(Row(op.weight), op.weight.size(), Row(stored));
    for (int64_t lag = 0; lag < op.taps(); ++lag) {
      for (int64_t c = 0; c < stride_; ++c)
        data_[lag * stride_ + c] = c < op.x.size ? stored[(c + 1) * op.taps() - 1 - lag] : 0;
    }
  }
  HWY_INLINE Vec operator()(int64_t lag, Part p) const {
    return load(data_ + lag * stride_ + p.at);
  }

 private:
  int64_t stride_;
  float* data_;
};

// The rows of x that a token's taps reach, newest first.
template <typename Values>
class Reach {
 public:
  Reach(const op::Convolution& op, int64_t token) {
    const auto* slots = op.token_slots.slots.data<int32_t>();
    const int64_t before = op.history
                               ? op.token_slots.indices.data<int32_t>()[token]
                               : op.documents.before(token, op.documents.first_key.data<int32_t>());
    for (; count < op.taps() && count <= before; ++count) {
      const bool is_here = !op.history || (count <= token && slots[token - count] == slots[token]);
      rows_[count] =
          is_here ? op.x.matrix.slice(token - count, 1)
                  : op.history.slice(slots[token] * op.taps() + (before - count) % op.taps(), 1);
      first_[count] = is_here ? op.x.first : 0;
    }
  }
  HWY_INLINE Vec operator()(int64_t lag, Part p) const {
    return (Values(rows_[lag]) + first_[lag])[p];
  }
  HWY_INLINE Vec convolved(const Taps& taps, Part p) const {
    Vec sum = splat(0);
    for (int64_t lag = 0; lag < count; ++lag) sum = hn::MulAdd((*this)(lag, p), taps(lag, p), sum);
    return sum;
  }

  int64_t count = 0;

 private:
  ConstTensor rows_[op::kMostTaps];
  int64_t first_[op::kMostTaps] = {};
};

template <typename Values>
void convolution_on(const op::Convolution& op, KernelContext& context) {
  const Taps taps(op, context);
  const int64_t tokens = op.y.rows();
  context.for_each_row(tokens, op.x.size, [&](int64_t token) HWY_ATTR {
    const Reach<Values> reach(op, token);
    const Values y(op.y, token);
    for (const Part p : Parts{op.x.size}) {
      const Vec sum = reach.convolved(taps, p);
      y.set(p, sum * sigmoid(sum).value);
    }
  });
  const auto *slots = op.token_slots.slots.data<int32_t>(),
             *indices = op.token_slots.indices.data<int32_t>();
  for (int64_t t = 0; op.history && t < tokens; ++t) {
    if (t + op.taps() < tokens && slots[t + op.taps()] == slots[t]) continue;
    copy_row(Row(op.x.matrix, t) + op.x.first, op.x.size,
             Row(op.history, slots[t] * op.taps() + indices[t] % op.taps()));
  }
}
MEGALITH_CHOOSE_ROWS(op::Convolution, convolution, y)

// Each task has a band of channels for all tokens, so the weight's gradient needs no other sum.
template <typename Values>
void convolution_backward_on(const op::ConvolutionBackward& back, KernelContext& context) {
  constexpr int64_t kBand = 512;
  const op::Convolution& op = back.forward;
  const Taps taps(op, context);
  const int64_t tokens = op.y.rows(), length = op.taps();
  const auto* first_keys = op.documents.first_key.data<int32_t>();
  context.for_each(ceil_div(op.x.size, kBand), [&](int64_t band, int) HWY_ATTR {
    const Parts channels{std::min(op.x.size, (band + 1) * kBand), band * kBand};
    // The sums' gradients for the last tokens, by token % taps, and the weight's by lag.
    float d_sums[op::kMostTaps][kBand], d_taps[op::kMostTaps][kBand] = {};
    for (int64_t t = tokens - 1; t >= 0; --t) {
      const Reach<Values> reach(op, t);
      const float* later[op::kMostTaps];
      int64_t readers = 0;
      for (; readers < length && t + readers < tokens &&
             op.documents.before(t + readers, first_keys) >= readers;
           ++readers)
        later[readers] = d_sums[(t + readers) % length];
      float* own = d_sums[t % length];
      const Values dy(op.y, t), dx = Values(back.dx.matrix, t) + back.dx.first;
      for (const Part p : channels) {
        const int64_t c = p.at - channels.at;
        const Vec sum = reach.convolved(taps, p);
        const Gate gate = sigmoid(sum);
        const Vec d_sum = dy[p] * hn::MulAdd(sum, gate.slope, gate.value);
        store(d_sum, own + c);
        Vec total = splat(0);
        for (int64_t lag = 0; lag < readers; ++lag)
          total = hn::MulAdd(load(later[lag] + c), taps(lag, p), total);
        dx.set(p, total);
        for (int64_t lag = 0; back.d_weight && lag < reach.count; ++lag)
          store(hn::MulAdd(reach(lag, p), d_sum, load(d_taps[lag] + c)), d_taps[lag] + c);
      }
    }
    for (int64_t c = channels.at; back.d_weight && c < channels.size; ++c) {
      for (int64_t lag = 0; lag < length; ++lag)
        back.d_weight.data<float>()[(c + 1) * length - 1 - lag] += d_taps[lag][c - channels.at];
    }
  });
}
MEGALITH_CHOOSE_ROWS(op::ConvolutionBackward, convolution_backward, forward.y)

op::DeltaGate gate_of(const op::DeltaGates& op, int64_t token, int64_t head) {
  const auto logit = [&](int which) {
    return value_at(op.logits.matrix, op.logits.offset(token, which) + head);
  };
  return {logit(0), logit(1), value_at(op.log_rate, head), value_at(op.bias, head)};
}

void delta_gates(const op::DeltaGates& op, KernelContext& context) {
  const int64_t heads = op.logits.size;
  context.for_each_row(op.gates.rows(), 64 * heads, [&](int64_t token) HWY_ATTR {
    float* gates = op.gates.data<float>() + 2 * heads * token;
    for (int64_t head = 0; head < heads; ++head) {
      const op::DeltaGate gate = gate_of(op, token, head);
      gates[head] = gate.beta;
      gates[heads + head] = gate.g;
    }
  });
}

void delta_gates_backward(const op::DeltaGatesBackward& op, KernelContext& context) {
  const int64_t heads = op.d_logits.size;
  context.for_each_row(op.d_bias.rows(), 64 * heads, [&](int64_t token) HWY_ATTR {
    const float* d_gates = op.forward.gates.data<float>() + 2 * heads * token;
    const Row d_logits(op.d_logits.matrix);
    for (int64_t head = 0; head < heads; ++head) {
      const op::DeltaGate gate = gate_of(op.forward, token, head);
      const float d_a = d_gates[heads + head] * gate.g_slope;
      (d_logits + op.d_logits.offset(token, 0))
          .set({head, 1}, splat(d_gates[head] * gate.beta_slope));
      (d_logits + op.d_logits.offset(token, 1)).set({head, 1}, splat(d_a));
      op.d_bias.data<float>()[token * heads + head] = d_a;
      op.d_log_rate.data<float>()[token * heads + head] = d_gates[heads + head] * gate.g;
    }
  });
}

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Convolution, convolution)
MEGALITH_DISPATCH(op::ConvolutionBackward, convolution_backward)
MEGALITH_DISPATCH(op::DeltaGates, delta_gates)
MEGALITH_DISPATCH(op::DeltaGatesBackward, delta_gates_backward)
}  // namespace megalith::cpu
#endif
