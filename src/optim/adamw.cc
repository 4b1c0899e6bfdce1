#include "optim/adamw.h"

namespace megalith {
namespace {

// The CPU's queue treats host memory as its device memory, so offloaded tensors are relabelled.
Tensor native(Tensor t) { return {t.address(), t.type(), t.shape(), Memory::kDevice}; }

}  // namespace

void queue_adamw(Queue& queue, const Bucket& bucket, const AdamSettings& adam, Tensor factor,
                 Tensor step_scalars, std::span<const Span> decoupled) {
  const Span mine = bucket[Role::kMaster].span();
  const LocalShard updated_weights{bucket.updated_weights, mine.first};
  const bool rounds = size_of(updated_weights.values.type()) == 2;
  // A skipped step writes no weights. That is only correct if the old weights are already there.
  const bool in_place = updated_weights.values.memory() == bucket[Role::kWeight].values.memory();
  const auto step = [&](Span span, bool decays, int rate) {
    const auto part = [&](Role role) { return native(bucket[role].at(span)); };
    if (span.empty()) return;
    queue.run(op::AdamW{.gradient = part(Role::kGradient),
                        .master = part(Role::kMaster),
                        .exp_avg = part(Role::kExpAvg),
                        .exp_avg_sq = part(Role::kExpAvgSq),
                        .weight = rounds && in_place ? native(updated_weights.at(span)) : Tensor(),
                        .factor = native(factor),
                        .step_scalars = native(step_scalars.part({rate, 2})),
                        .beta1 = adam.beta1,
                        .beta2 = adam.beta2,
                        .epsilon = adam.epsilon,
                        .decays = decays});
  };
  const int64_t decayed = adam.decays_all ? bucket.layout->size : bucket.layout->decayed;
  const auto step_range = [&](Span range, int rate) {
    step(mine.within(range).within({0, decayed}), /*decays=*/true, rate);
    step(mine.within(range).within({decayed, bucket.layout->size}), /*decays=*/false, rate);
  };
  int64_t done = 0;
  for (const Span range : decoupled) {
    step_range({std::exchange(done, range.end), range.first}, 0);
    step_range(range, 1);
  }
  step_range({done, bucket.layout->size}, 0);
  if (rounds && !in_place) {
    queue.run(op::Cast{native(bucket[Role::kMaster].values), native(updated_weights.values)});
  }
}

}  // namespace megalith
