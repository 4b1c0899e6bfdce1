// Loads tensors from checkpoint files into this rank's shards, reading only this rank's part.
#pragma once

#include "checkpoint/reshard/lazy_tensor.h"
#include "params/initializer.h"

namespace megalith {

// Copies LazyTensors into a ParamStore. It holds staging memory from the workspace's scratch and
// host arenas while it lives.
class TensorShardLoader {
 public:
  explicit TensorShardLoader(const ParamStore& params);

  // Copies this rank's part of `values` into `param`, converting the type.
  void operator()(const LazyTensor& values, Param param, Role role) const;

 private:
  const ParamTable& table_;
  ParamInitializer initializer_;
  Arena::Scope scope_;
  Tensor staging_;
};

}  // namespace megalith
