// A copy of the training state in host memory, from which a checkpoint is written while training
// goes on.
#pragma once

#include "params/store.h"

namespace megalith {

// Each replica copies an equal part of every bucket, whether ZeRO shards it or not, so the ranks
// together hold the state once. The memory comes from the workspace's host arena.
class Snapshot {
 public:
  Snapshot(const ParamStore& params, std::span<const Role> roles);

  void take() const;  // Returns when the state may change again.
  const LocalShard& of(Param param, Role role) const {
    return copies_[params_.table().position(param).bucket][int(role)];
  }

 private:
  const ParamStore& params_;
  std::vector<std::array<LocalShard, kRoles>> copies_;  // By the table's buckets.
  std::vector<op::Copy> moves_;
};

// An FP8 weight is saved as the 16-bit weight that it was cast from, which its master gives.
inline Role stored_role(const BucketLayout& bucket, Role role) {
  return role == Role::kWeight && is_fp8(bucket.type) ? Role::kMaster : role;
}

}  // namespace megalith
