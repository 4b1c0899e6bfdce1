#include "train/metrics/router_metrics.h"

#include <algorithm>
#include <numeric>

namespace megalith {

Metrics router_metrics(const ModelSpec& spec, const RouterSums& sums) {
  if (!sums.all) return {};
  Metrics metrics{{"load_balancing_loss", 0, "load_balancing_loss"},
                  {"expert_imbalance", 0, "expert imbalance"}};
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    const std::optional<ExpertsSpec>& experts = spec.blocks[layer].experts;
    if (!experts) continue;
    const std::span<const float> counts = sums.counts(layer, experts->count).host<float>();
    const double mean = std::accumulate(counts.begin(), counts.end(), 0.0) / double(counts.size());
    const double imbalance = mean > 0 ? std::ranges::max(counts) / mean : 1;
    metrics[0].value += sums.balance_loss(layer).host<float>()[0];
    metrics[1].value = std::max(metrics[1].value, imbalance);
    metrics.push_back({fmt::format("expert_imbalance/{}", layer), imbalance});
  }
  metrics[0].value /= double(metrics.size() - 2);
  return metrics;
}

}  // namespace megalith
