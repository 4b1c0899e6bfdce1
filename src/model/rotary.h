// Rotary positions (RoPE), with the scalings that extend a model's context.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace megalith {

struct RotarySpec {
  int64_t channels = 0;  // How many channels of each head are rotated.
  double base = 10000;
  double factor = 1;  // Divides the frequencies, to extend the context.
  // Llama 3's scaling divides only the frequencies that make fewer than `low_freq_factor` turns in
  // `original_positions`, keeps those that make more than `high_freq_factor`, and interpolates
  // between them. If `original_positions` is 0, all frequencies are divided.
  int64_t original_positions = 0;
  double low_freq_factor = 0, high_freq_factor = 0;

  // Other scalings, such as YaRN, give each pair of channels its own divisor.
  std::vector<double> divisors;
  // LongRoPE takes these instead for a sequence of at most `short_positions` tokens.
  std::vector<double> short_divisors;
  int64_t short_positions = 0;
  // What llama.cpp computes YaRN's divisors from. It is unset if their ramp is not the usual one.
  struct Yarn {
    double factor = 1;
    int64_t original_positions = 0;
    bool truncates =
        true;  // The ramp's ends are whole pairs of channels, as they always are there.

    bool operator==(const Yarn&) const = default;
  };
  std::optional<Yarn> yarn;
  double magnitude = 1;  // Multiplies the cosines and the sines.

  bool operator==(const RotarySpec&) const = default;
};

// What multiplies a query: factor · (1 + beta · ln(1 + floor(position / period))).
struct QueryScale {
  double factor = 1, beta = 0;
  int64_t period = 1;

  bool operator==(const QueryScale&) const = default;
};

// For each pair of channels, what all of the scaling divides its frequency by.
std::vector<double> frequency_divisors(const RotarySpec& rotary);

// A table for sequences of up to `positions` tokens has a row for each position. If LongRoPE treats
// those sequences as long, the rows for short ones follow.
int64_t rotary_rows(const RotarySpec& rotary, int64_t positions);

// Some rows of that table, [count, channels]: each position's cosines, then its sines, all times
// `scale`.
std::vector<float> rotary_table(const RotarySpec& rotary, const QueryScale& scale,
                                int64_t positions, int64_t first, int64_t count);

}  // namespace megalith
