#include "zero/weight_gatherer.h"

namespace megalith {

WeightGatherer::WeightGatherer(const ParamStore& params, const Mesh& mesh)
    : params_(params),
      mesh_(mesh),
      queue_(params.workspace().queue()),
      windowed_(params.windowed(Role::kWeight)),
      stagings_(windowed_ ? ParamStore::kWindows : params.table().units().size()) {}

// Copies this rank's shard, and then all-gathers the bucket's other shards if it `gathers`.
AsyncWork WeightGatherer::send(ConstTensor from, Tensor to, const Bucket& bucket, bool gathers) {
  Queue& via = from.memory() == to.memory() ? queue_ : params_.workspace().copy_queue(to.memory());
  via.run(op::Copy{from, to});
  Group& replicas = replicas_of(bucket);
  return gathers && replicas.size() > 1 ? replicas.start(collective::AllGather{bucket.weights}, via)
                                        : copies_of(via);
}

void WeightGatherer::prefetch(int unit) {
  if (const int tied_to = params_.table().units()[unit].tied_to; tied_to >= 0) prefetch(tied_to);
  Staging& staging = staging_of(unit);
  if (!windowed_ || staging.unit == unit) return;
  staging.arrival.join(queue_);
  staging.unit = unit;
  for (const Bucket& bucket : params_.buckets_of(unit)) {
    const Tensor own = bucket.weights.part(replicas_of(bucket).place());
    staging.arrival.add(send(bucket[Role::kWeight].values, own, bucket, /*gathers=*/true));
  }
}

void WeightGatherer::acquire(int unit) {
  prefetch(unit);
  if (const int tied_to = params_.table().units()[unit].tied_to; tied_to >= 0) acquire(tied_to);
  staging_of(unit).arrival.join(queue_);
}

void WeightGatherer::publish(const Bucket& bucket) {
  const Tensor weight = bucket[Role::kWeight].at(bucket[Role::kMaster].span());
  const bool gathers = params_.sharded(Role::kMaster) && !windowed_;
  Staging& staging = staging_of(bucket.layout->unit);
  staging.unit = -1;
  if (weight.memory() != bucket.updated_weights.memory()) {
    staging.arrival.add(send(bucket.updated_weights, weight, bucket, gathers));
  } else if (gathers) {
    staging.arrival.add(replicas_of(bucket).start(collective::AllGather{bucket.weights}, queue_));
  }
}

void WeightGatherer::invalidate() {
  for (Staging& staging : stagings_) staging.unit = -1;
}

void WeightGatherer::wait_for_transfers() {
  for (Staging& staging : stagings_) staging.arrival.join(queue_);
}

}  // namespace megalith
