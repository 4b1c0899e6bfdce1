#include "zero/weight_gatherer.h"

namespace megalith {

WeightGatherer::WeightGatherer(const ParamStore& params, const Mesh& mesh)
    : params_(params),
      data_(mesh.data()),
      queue_(params.workspace().queue()),
      windowed_(params.windowed(Role::kWeight)),
      stagings_(windowed_ ? ParamStore::kWindows : params.table().units().size()) {}

// Copies this rank's shard, and then all-gathers the other shards if `gathered` is given.
AsyncWork WeightGatherer::send(ConstTensor from, Tensor to, Tensor gathered) {
  Queue& via = from.memory() == to.memory() ? queue_ : params_.workspace().copy_queue(to.memory());
  via.run(op::Copy{from, to});
  return gathered && data_.size() > 1 ? data_.start(collective::AllGather{gathered}, via)
                                      : copies_of(via);
}

void WeightGatherer::prefetch(int unit) {
  if (const int tied_to = params_.table().units()[unit].tied_to; tied_to >= 0) prefetch(tied_to);
  Staging& staging = staging_of(unit);
  if (!windowed_ || staging.unit == unit) return;
  staging.arrival.join(queue_);
  staging.unit = unit;
  for (const Bucket& bucket : params_.buckets_of(unit)) {
    staging.arrival =
        send(bucket[Role::kWeight].values, bucket.weights.part(data_.place()), bucket.weights);
  }
}

void WeightGatherer::acquire(int unit) {
  prefetch(unit);
  if (const int tied_to = params_.table().units()[unit].tied_to; tied_to >= 0) acquire(tied_to);
  staging_of(unit).arrival.join(queue_);
}

void WeightGatherer::publish(const Bucket& bucket) {
  const Tensor weight = bucket[Role::kWeight].at(bucket[Role::kMaster].span());
  const Tensor gathered = params_.sharded(Role::kMaster) && !windowed_ ? bucket.weights : Tensor();
  Staging& staging = staging_of(bucket.layout->unit);
  staging.unit = -1;
  if (weight.memory() != bucket.updated_weights.memory()) {
    staging.arrival = send(bucket.updated_weights, weight, gathered);
  } else if (gathered && data_.size() > 1) {
    staging.arrival = data_.start(collective::AllGather{gathered}, queue_);
  }
}

void WeightGatherer::wait_for_transfers() {
  for (Staging& staging : stagings_) staging.arrival.join(queue_);
}

}  // namespace megalith
