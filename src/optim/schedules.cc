#include "optim/schedules.h"

#include <algorithm>
#include <cmath>

namespace megalith {
namespace {

// Falls from 1 to 0 as `progress` goes from 0 to 1.
double remaining(Decay decay, double progress) {
  switch (decay) {
    case Decay::kCosine:
      return (1 + std::cos(M_PI * progress)) / 2;
    case Decay::kExponential:
      return 2 * std::pow(0.5, progress) - 1;
    case Decay::kMinusSqrt:
      return 1 - std::sqrt(progress);
    default:
      return 1 - progress;
  }
}

}  // namespace

double RateSchedule::at(int64_t samples) const {
  const auto n = double(samples);
  if (warmup > 0 && n <= warmup) return start + (peak - start) * n / warmup;
  if (decay == Decay::kConstant) return peak;
  if (n > end) return least;
  if (decay == Decay::kInverseSquareRoot) {
    return std::max(least, peak * std::sqrt(std::max(warmup, 1.0) / std::max(n, 1.0)));
  }
  const double begin = stable_until.value_or(warmup);
  return n <= begin ? peak : least + (peak - least) * remaining(decay, (n - begin) / (end - begin));
}

double WeightDecaySchedule::at(int64_t samples) const {
  if (style == Decay::kConstant || double(samples) > length) return end;
  return end + (start - end) * remaining(style, double(samples) / length);
}

int64_t BatchRamp::at(int64_t consumed) const {
  if (increment == 0 || start == full || consumed >= length) return full;
  const int64_t increments = (full - start) / increment;
  return start + increment * int64_t(double(consumed) / (double(length) / double(increments)));
}

int64_t BatchRamp::steps_for(int64_t samples) const {
  int64_t steps = 0, consumed = 0;
  for (; at(consumed) < full && consumed + at(consumed) <= samples; ++steps)
    consumed += at(consumed);
  return steps + (samples - consumed) / full;
}

}  // namespace megalith
