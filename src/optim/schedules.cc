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

// GPT-NeoX does not clamp the progress at 1, so a cosine rises again after its decay has ended.
double neox_lr(const LrSchedule& s, double n) {
  const bool old = s.formula == LrFormula::kOldNeox;
  if (s.warmup > 0 && n <= s.warmup) return s.peak * (old ? n : std::max(n, s.step)) / s.warmup;
  const double progress = old ? (std::min(n, s.end - s.warmup) - s.warmup) / s.end
                              : (n - s.warmup) / std::max(s.end - s.warmup, 1.0);
  if (s.decay == Decay::kCosine && !old)
    return s.min_lr + (s.peak - s.min_lr) * remaining(s.decay, progress);
  const double fraction = s.decay == Decay::kConstant      ? 1
                          : s.decay == Decay::kExponential ? std::exp(-0.693 * progress)
                                                           : remaining(s.decay, progress);
  return std::max(s.min_lr, s.peak * fraction);
}

// DeepSpeed steps its scheduler after the optimizer and counts from -1, so it runs a step behind.
double deepspeed_lr(const LrSchedule& s, double n) {
  const double k = n / s.step - 1, warmup = std::max(2.0, s.warmup / s.step), end = s.end / s.step;
  if (k < 0) return s.decay == Decay::kCosine ? 0 : s.start;
  if (k < warmup) {
    const double risen =
        s.formula == LrFormula::kDeepSpeed ? std::log(k + 1) / std::log(warmup) : k / warmup;
    return s.start + (s.peak - s.start) * risen;
  }
  if (s.decay == Decay::kConstant) return s.peak;
  const double length = std::max(1.0, end - warmup);
  const double fraction = s.decay == Decay::kCosine
                              ? remaining(s.decay, std::min(1.0, (k - warmup + 1) / length))
                              : std::max(0.0, (end - k) / length);
  return s.min_lr + (s.peak - s.min_lr) * fraction;
}

}  // namespace

LrSchedule LrSchedule::restarted(const LrRestart& restart) const {
  const auto before = double(restart.samples);
  return {.peak = restart.peak,
          .min_lr = std::min(min_lr, restart.peak),
          .start = restart.from,
          .warmup = restart.warmup,
          .end = end - before,
          .decay = decay,
          .stable_until = std::max(stable_until.value_or(0) - before, restart.warmup),
          .origin = restart.samples};
}

double LrSchedule::at(int64_t samples) const {
  const auto n = double(samples - origin);
  if (formula == LrFormula::kNeox || formula == LrFormula::kOldNeox) return neox_lr(*this, n);
  if (formula != LrFormula::kMegatron) return deepspeed_lr(*this, n);
  if (warmup > 0 && n <= warmup) return start + (peak - start) * n / warmup;
  if (decay == Decay::kConstant) return peak;
  if (n > end) return min_lr;
  if (decay == Decay::kInverseSquareRoot) {
    return std::max(min_lr, peak * std::sqrt(std::max(double(origin) + warmup, 1.0) /
                                             std::max(double(samples), 1.0)));
  }
  const double begin = stable_until.value_or(warmup);
  return n <= begin ? peak
                    : min_lr + (peak - min_lr) * remaining(decay, (n - begin) / (end - begin));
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
