// fp16 has too little range for small gradients, so the loss is multiplied up before the backward
// pass. This is Megatron's rule for by how much.
#pragma once

#include <algorithm>
#include <cstdint>

namespace megalith {

struct LossScalePolicy {
  bool dynamic = false;
  double initial = 1, least = 1;
  int64_t window = 1000;   // Clean steps before the scale doubles.
  int64_t hysteresis = 2;  // Overflows before it starts to halve.
};

struct LossScale {
  double value = 1;
  int64_t clean_steps = 0;
  int64_t overflows = 0;  // Since it last doubled.

  void update(const LossScalePolicy& policy, bool overflowed) {
    constexpr double kMost = 0x1p100;  // It must stay an fp32 number.
    if (!policy.dynamic) return;
    if (overflowed) {
      clean_steps = 0;
      if (++overflows >= policy.hysteresis) value = std::max(value / 2, policy.least);
    } else if (++clean_steps >= policy.window) {
      *this = {.value = std::min(value * 2, kMost)};
    }
  }
};

}  // namespace megalith
