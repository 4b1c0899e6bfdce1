// The schedules of the learning rate, the weight decay and the batch size. They are functions of
// the number of samples, not of steps.
#pragma once

#include <cstdint>
#include <optional>

namespace megalith {

enum class Decay { kConstant, kLinear, kCosine, kInverseSquareRoot, kExponential, kMinusSqrt };

// The same settings give slightly different learning rates in each trainer. DeepSpeed's warm-up is
// logarithmic by default.
enum class LrFormula { kMegatron, kNeox, kOldNeox, kDeepSpeed, kDeepSpeedLinear };

// A schedule that begins in the middle of a run: after `samples`, it warms up from `from` to
// `peak`.
struct LrRestart {
  int64_t samples = 0;
  double warmup = 0, from = 0, peak = 0;
  std::optional<double> decoupled_from;  // What --decoupled-lr's schedule had reached.
};

// The learning rate as a function of the samples in the successful steps so far.
struct LrSchedule {
  double peak = 0, min_lr = 0, start = 0;
  double warmup = 0;
  double end = 0;  // Where the decay ends, counting the warm-up.
  Decay decay = Decay::kLinear;
  // For a warmup-stable-decay schedule: where the decay begins. It may be negative.
  std::optional<double> stable_until;
  LrFormula formula = LrFormula::kMegatron;
  double step = 1;     // The samples in a step, for the formulae that count steps.
  int64_t origin = 0;  // The samples from which all the lengths count.

  double at(int64_t samples) const;
  LrSchedule restarted(const LrRestart& restart) const;  // Its decay ends where it did.
  bool operator==(const LrSchedule&) const = default;
};

// Weight decay, moving from `start` to `end` over `length` samples.
struct WeightDecaySchedule {
  double start = 0, end = 0, length = 1;
  Decay style = Decay::kConstant;

  double at(int64_t samples) const;
};

// The global batch grows from `start` by `increment`, and is `full` after `length` samples.
struct BatchRamp {
  int64_t full = 0, start = 0, increment = 0, length = 0;

  int64_t at(int64_t consumed) const;
  int64_t steps_for(int64_t samples) const;  // A last partial batch is dropped.
};

}  // namespace megalith
