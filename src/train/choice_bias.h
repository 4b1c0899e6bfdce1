// DeepSeek-V3's balancing without a loss, which Megatron calls expert bias. After each step, the
// bias of an expert rises if it had fewer tokens than the mean, and falls if it had more.
#pragma once

#include "model/model.h"

namespace megalith {

class ChoiceBias {
 public:
  // With a rate of 0 it does nothing.
  ChoiceBias(const Model& model, float rate);

  // `sums` is on the host, and has the counts of all ranks. Those are whole numbers, so every
  // layout makes the same change.
  void update(const RouterSums& sums) const;

 private:
  // This rank's part of one layer's bias, and its copy on the host.
  struct Shard {
    int64_t layer, experts, first;
    Tensor stored, copy;
  };

  Queue& queue_;
  float rate_;
  std::vector<Shard> shards_;
};

}  // namespace megalith
