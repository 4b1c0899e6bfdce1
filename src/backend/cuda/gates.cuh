// The functions that activations and gates are made of.
#pragma once

#include "backend/cuda/device.cuh"

namespace megalith::cuda {

// Each activation is x·gate(x), with a gate that rises from 0 to 1.
struct Gate {
  float value, slope;
};

// The fast exponential and division are within a few units in the last place, and keep these
// kernels waiting on memory and not on arithmetic.
__device__ inline Gate sigmoid(float x) {
  const float odds = __expf(fminf(-x, 80));
  const float value = __fdividef(1, 1 + odds);
  return {value, value * odds * value};
}

template <ActivationKind kKind>
__device__ Gate gate(float x) {
  if constexpr (kKind == ActivationKind::kSwiglu) {
    return sigmoid(x);
  } else if constexpr (kKind != ActivationKind::kGeluErf) {
    // (1 + tanh u) / 2 is sigmoid(2u), with u = sqrt(2/π)·(x + 0.044715·x³).
    constexpr float kLinear = 1.5957691216F, kCubic = kLinear * 0.044715F;
    const Gate s = sigmoid(x * (kLinear + kCubic * x * x));
    return {s.value, s.slope * (kLinear + 3 * kCubic * x * x)};
  } else {
    return {0.5F + 0.5F * erff(x * 0.7071067812F), 0.3989422804F * __expf(-0.5F * x * x)};
  }
}

}  // namespace megalith::cuda
