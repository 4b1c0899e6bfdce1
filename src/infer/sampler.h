#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace megalith {

// They apply in this order, and mean what they do in transformers.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0.8;  // 0 is greedy.
  int64_t top_k = 0;         // 0: all.
  double top_p = 1;
};

// Each token's odds of coming next, after the text `so_far`. The likeliest has 1.
std::vector<double> odds_of(std::span<const float> logits, const Sampling& sampling,
                            std::span<const int32_t> so_far);

// A draw from those odds, given `uniform` in (0, 1).
int32_t sample(std::span<const float> logits, const Sampling& sampling,
               std::span<const int32_t> so_far, double uniform);

}  // namespace megalith
