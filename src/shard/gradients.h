// Sums gradients over the ranks, each unit's beside the backward pass of the next.
#pragma once

#include "comm/mesh.h"
#include "params/store.h"

namespace megalith {

class GradientFlow {
 public:
  GradientFlow(const ParamStore& params, const Mesh& mesh);

  // Around a unit's backward pass. `last`: for the step's last micro-batch.
  void begin(int unit);
  void end(int unit, bool last);

  // Leaves each kept gradient summed over all that contribute to it. squares: [1] fp32, += the
  // squares of those that this rank answers for, so that all the ranks count each gradient once.
  void finish(Tensor squares);

 private:
  // A window, or else a unit's own buffer.
  struct Room {
    const Bucket* bucket = nullptr;
    bool open = false;  // Layers are adding to it. Otherwise it is being reduced.
    Pending reduction;
  };
  Room& room_of(int unit) { return rooms_[windowed_ ? params_.window_of(unit) : unit]; }
  void vacate(Room& room);
  void sum_across_the_model(const Bucket& bucket, const Kept& gradient, Tensor squares) const;

  const ParamStore& params_;
  const Mesh& mesh_;
  Queue& queue_;
  bool windowed_;
  std::vector<Room> rooms_;
};

}  // namespace megalith
