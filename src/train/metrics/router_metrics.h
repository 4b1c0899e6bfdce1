// How evenly a step's tokens were spread over the experts.
#pragma once

#include "model/unit.h"
#include "train/metrics/metric.h"

namespace megalith {

// The layers' mean balance loss, and each layer's imbalance: its busiest expert's load over the
// mean. All are 1 at balance. `sums` is on the host, and there are no metrics if it is absent.
Metrics router_metrics(const ModelSpec& spec, const RouterSums& sums);

}  // namespace megalith
