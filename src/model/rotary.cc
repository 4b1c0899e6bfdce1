#include "model/rotary.h"

#include <algorithm>
#include <cmath>

namespace megalith {
namespace {

// Frequencies and angles are fp32 on purpose: published weights were trained on that rounding.
std::vector<float> frequencies_of(const RotarySpec& rotary, const std::vector<double>& divisors) {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < rotary.channels / 2; ++i) {
    const float plain = 1 / std::pow(float(rotary.base), float(2 * i) / float(rotary.channels));
    double spared = 0;
    if (rotary.original_positions > 0) {
      const double turns = double(rotary.original_positions) * plain / (2 * M_PI);
      spared = std::clamp(
          (turns - rotary.low_freq_factor) / (rotary.high_freq_factor - rotary.low_freq_factor), 0.,
          1.);
    }
    const double scaled = plain * (spared + (1 - spared) / rotary.factor);
    frequencies.push_back(float(divisors.empty() ? scaled : scaled / divisors[i]));
  }
  return frequencies;
}

}  // namespace

int64_t rotary_rows(const RotarySpec& rotary, int64_t positions) {
  return positions + (positions > rotary.short_positions ? rotary.short_positions : 0);
}

std::vector<float> rotary_table(const RotarySpec& rotary, int64_t positions,
                                const QueryScale& scale) {
  std::vector<float> table;
  table.reserve(rotary_rows(rotary, positions) * rotary.channels);
  const auto add_rows = [&](int64_t count, const std::vector<double>& divisors) {
    const std::vector<float> frequencies = frequencies_of(rotary, divisors);
    for (int64_t position = 0; position < count; ++position) {
      const int64_t periods = position / scale.period;
      const auto magnitude =
          float(rotary.magnitude * scale.factor * (1 + scale.beta * std::log1p(periods)));
      for (const float each : frequencies)
        table.push_back(magnitude * std::cos(float(position) * each));
      for (const float each : frequencies)
        table.push_back(magnitude * std::sin(float(position) * each));
    }
  };
  if (positions > rotary.short_positions) add_rows(positions, rotary.divisors);
  add_rows(std::min(positions, rotary.short_positions), rotary.short_divisors);
  return table;
}

}  // namespace megalith
