#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace megalith {
namespace {

std::vector<float> penalised(std::span<const float> logits, double penalty,
                             std::span<const int32_t> so_far) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw Error(
        Status::kFailed, cause::kNonFiniteLoss,
        "the model's logits are not finite; its weights are damaged, or too large for --fp16");
  }
  std::vector<float> scores(logits.begin(), logits.end());
  for (const int32_t id : so_far) {
    scores[id] = float(logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty);
  }
  return scores;
}

// Keeps the likeliest tokens, up to the one with which they hold `share` of the odds.
void keep_nucleus(std::vector<double>& odds, double share) {
  const double total = std::reduce(odds.begin(), odds.end());
  // All those below this cannot make up the rest, so only the few above it need sorting.
  const double least = (1 - share) * total / double(odds.size());
  std::vector<std::pair<double, size_t>> likely;
  for (size_t id = 0; id < odds.size(); ++id) {
    if (odds[id] >= std::min(least, 1.0)) likely.emplace_back(-odds[id], id);
  }
  std::ranges::sort(likely);
  std::ranges::fill(odds, 0);
  for (double kept = 0; const auto& [negated, id] : likely) {
    kept += odds[id] = -negated;
    if (kept >= share * total) break;
  }
}

}  // namespace

std::vector<double> odds_of(std::span<const float> logits, const Sampling& sampling,
                            std::span<const int32_t> so_far) {
  const std::vector<float> scores = penalised(logits, sampling.repetition_penalty, so_far);
  const float best = std::ranges::max(scores);
  float least = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(scores)) {
    std::vector<float> top(sampling.top_k);
    std::ranges::partial_sort_copy(scores, top, std::greater());
    least = top.back();
  }
  std::vector<double> odds(scores.size());
  std::ranges::transform(scores, odds.begin(), [&](float score) {
    return score < least ? 0 : std::exp((score - best) / sampling.temperature);
  });
  if (sampling.top_p < 1) keep_nucleus(odds, sampling.top_p);
  return odds;
}

int32_t sample(std::span<const float> logits, const Sampling& sampling,
               std::span<const int32_t> so_far, double uniform) {
  if (sampling.temperature == 0) {
    const std::vector<float> scores = penalised(logits, sampling.repetition_penalty, so_far);
    return int32_t(std::ranges::find(scores, std::ranges::max(scores)) - scores.begin());
  }
  std::vector<double> running = odds_of(logits, sampling, so_far);
  std::partial_sum(running.begin(), running.end(), running.begin());
  return int32_t(std::ranges::upper_bound(running, uniform * running.back()) - running.begin());
}

}  // namespace megalith
