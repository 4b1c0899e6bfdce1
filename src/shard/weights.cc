#include "shard/weights.h"

namespace megalith {

WeightFlow::WeightFlow(const ParamStore& params, const Mesh& mesh)
    : params_(params),
      data_(mesh.data()),
      queue_(params.workspace().queue()),
      windowed_(params.windowed(Role::kWeight)),
      rooms_(windowed_ ? ParamStore::kWindows : params.table().units().size()) {}

void WeightFlow::prefetch(int unit) {
  if (const int lender = params_.table().units()[unit].lender; lender >= 0) prefetch(lender);
  Room& room = room_of(unit);
  if (!windowed_ || room.unit == unit) return;
  room.arrival.join(queue_);
  room.unit = unit;
  for (const Bucket& bucket : params_.buckets_of(unit)) {
    queue_.run(op::Copy{bucket[Role::kWeight].values, bucket.weights.part(data_.place())});
    room.arrival = data_.start(collective::AllGather{bucket.weights}, queue_);
  }
}

void WeightFlow::acquire(int unit) {
  prefetch(unit);
  if (const int lender = params_.table().units()[unit].lender; lender >= 0) acquire(lender);
  room_of(unit).arrival.join(queue_);
}

void WeightFlow::publish(const Bucket& bucket) {
  const Tensor weight = bucket[Role::kWeight].at(bucket[Role::kMaster].span());
  if (weight.memory() != bucket.rounded.memory()) queue_.run(op::Copy{bucket.rounded, weight});
  Room& room = room_of(bucket.layout->unit);
  room.unit = -1;
  if (params_.sharded(Role::kMaster) && !windowed_) {
    room.arrival = data_.start(collective::AllGather{bucket.weights}, queue_);
  }
}

void WeightFlow::settle() {
  for (Room& room : rooms_) room.arrival.join(queue_);
}

}  // namespace megalith
