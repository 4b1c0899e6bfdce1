// Tensors from files to where this rank keeps them. It reads only its own part of each.
#pragma once

#include "checkpoint/names.h"
#include "formats/safetensors.h"
#include "params/filling.h"

namespace megalith {

// Holds its staging memory, from the workspace's scratch and host arenas, for as long as it lives.
class Upload {
 public:
  explicit Upload(const ParamStore& params);

  // Fills the rows of the parameter that `layout` names, converting the type.
  void operator()(const StoredTensor& stored, const NamedTensor& layout, Role role) const;

 private:
  const ParamTable& table_;
  Filling filling_;
  Arena::Scope scope_;
  Tensor staging_;
};

}  // namespace megalith
