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

std::vector<double> frequency_divisors(const RotarySpec& rotary) {
  const std::vector<float> plain = frequencies_of({rotary.channels, rotary.base}, {}),
                           scaled = frequencies_of(rotary, rotary.divisors);
  std::vector<double> divisors(plain.size());
  std::ranges::transform(plain, scaled, divisors.begin(), std::divides<double>());
  return divisors;
}

int64_t rotary_rows(const RotarySpec& rotary, int64_t positions) {
  return positions + (positions > rotary.short_positions ? rotary.short_positions : 0);
}

std::vector<float> rotary_table(const RotarySpec& rotary, const QueryScale& scale,
                                int64_t positions, int64_t first, int64_t count) {
  const std::vector<float> of_long = frequencies_of(rotary, rotary.divisors),
                           of_short = frequencies_of(rotary, rotary.short_divisors);
  std::vector<float> table;
  table.reserve(count * rotary.channels);
  for (int64_t row = first; row < first + count; ++row) {
    const bool is_short = row >= positions || positions <= rotary.short_positions;
    const int64_t position = row % positions, periods = position / scale.period;
    const auto magnitude =
        float(rotary.magnitude * scale.factor * (1 + scale.beta * std::log1p(periods)));
    for (const float each : is_short ? of_short : of_long)
      table.push_back(magnitude * std::cos(float(position) * each));
    for (const float each : is_short ? of_short : of_long)
      table.push_back(magnitude * std::sin(float(position) * each));
  }
  return table;
}

}  // namespace megalith
