#include "train/choice_bias.h"

#include <numeric>

namespace megalith {

ChoiceBias::ChoiceBias(const Model& model, float rate)
    : queue_(model.workspace().queue()), rate_(rate) {
  const ParamTable& table = model.params().table();
  for (int64_t layer = 0; rate > 0 && layer < model.spec().layers(); ++layer) {
    const Param param = table.find(block_prefix(layer) + std::string(kChoiceBias));
    const Bucket* bucket = param ? model.params().bucket_of(param) : nullptr;
    if (!bucket) continue;
    const LocalShard& kept = (*bucket)[Role::kWeight];
    const int64_t first = table.position(param).span.first, experts = table[param].shape.size();
    // Every replica takes room for all of it, so that one rank's plan holds for the others.
    const Tensor room = model.workspace().host.take(DType::kF32, experts);
    if (const Span own = kept.span().within({first, first + experts}); !own.empty())
      shards_.push_back(
          {layer, experts, own.first - first, kept.at(own), room.slice(0, own.size())});
  }
}

void ChoiceBias::update(const RouterSums& sums) const {
  if (shards_.empty()) return;
  for (const Shard& shard : shards_) queue_.run(op::Copy{shard.stored, shard.copy});
  queue_.wait();
  for (const Shard& shard : shards_) {
    const std::span<const float> counts = sums.counts(shard.layer, shard.experts).host<float>();
    const double mean = std::accumulate(counts.begin(), counts.end(), 0.0) / double(shard.experts);
    for (int64_t expert = shard.first; float& bias : shard.copy.host<float>()) {
      const double count = counts[expert++];
      bias += count < mean ? rate_ : count > mean ? -rate_ : 0;
    }
    queue_.run(op::Copy{shard.copy, shard.stored});
  }
  queue_.wait();
}

}  // namespace megalith
