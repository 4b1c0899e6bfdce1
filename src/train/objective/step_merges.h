// One step's state for Dynamic Memory Compression: what the layers read, and what they count.
#pragma once

#include "config/flags/dmc.h"
#include "model/model.h"
#include "optim/adamw.h"
#include "train/metrics/metric.h"

namespace megalith {

inline constexpr std::string_view kCacheCompression = "cache_compression";  // A metric.

// Is shown a layer's projections in the first stage, before they fade: [tokens, this rank's
// qkv_width] on the device. A token's `counted` is 0 if it is padding.
using QkvObserver =
    std::function<void(int64_t layer, ConstTensor qkv, std::span<const float> counted)>;

class StepMerges {
 public:
  // `samples` is the most that this rank has in a step.
  StepMerges(const Model& model, const DmcRecipe& recipe, int64_t sequence_length, int64_t samples);

  // The caller sets these.
  DmcStep step;
  QkvObserver observer;

  // Takes this rank's rows, from a batch of `all_samples`. A token counts if the loss depends on
  // it.
  void stage(std::span<const float> weights, std::span<const int32_t> first_key,
             int64_t all_samples);
  void begin() const;
  DmcBatch take(Span tokens, Arena& arena, bool upload) const;
  Update with_decision_rate(Update update) const;  // For the rows that make the decisions' logits.
  void end() const;  // Queues the sum of the counts over the ranks, and their copy to the host.
  Metrics metrics(bool of_training) const;  // Valid once the queue has finished.

 private:
  const Model& model_;
  Queue& queue_;
  DmcRecipe recipe_;
  int64_t sequence_length_;
  Tensor counted_, host_scalars_, host_counts_;
  Tensor scalars_, counts_;  // On the device.
};

}  // namespace megalith
