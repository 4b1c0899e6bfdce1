// Brings a unit's full weights to the device before it runs, by all-gathering ZeRO's shards or
// copying offloaded weights from the host.
#pragma once

#include "comm/mesh.h"
#include "params/store.h"

namespace megalith {

// Tracks which unit's weights each device buffer holds, and the transfers into it.
class WeightGatherer {
 public:
  WeightGatherer(const ParamStore& params, const Mesh& mesh);

  // Starts gathering the weights of the next unit while the current one runs.
  void prefetch(int unit);
  // Makes the work queued from now on wait for the unit's weights, including tied ones.
  void acquire(int unit);

  // Lets the work queued from now on write the bucket's `updated_weights`, which may lie in a
  // window.
  void wait_until_writable(const Bucket& bucket) {
    staging_of(bucket.layout->unit).arrival.join(queue_);
  }
  // Starts distributing the `updated_weights` of an optimizer step. Their next use waits for that.
  void publish(const Bucket& bucket);
  // Waits for all transfers in flight.
  void wait_for_transfers();
  void invalidate();  // The shards have been written, so each unit is to be gathered again.

 private:
  // A weight buffer on the device: a window that units share, or one unit's own buffer.
  struct Staging {
    int unit = -1;
    AsyncWork arrival;
  };
  Staging& staging_of(int unit) { return stagings_[windowed_ ? params_.window_of(unit) : unit]; }
  Group& replicas_of(const Bucket& bucket) const {
    return mesh_.replicas(bucket.layout->of_experts);
  }
  AsyncWork send(ConstTensor from, Tensor to, const Bucket& bucket, bool gathers);

  const ParamStore& params_;
  const Mesh& mesh_;
  Queue& queue_;
  bool windowed_;
  std::vector<Staging> stagings_;
};

}  // namespace megalith
