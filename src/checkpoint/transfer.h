// Tensors between files and the device, in pieces of bounded size.
#pragma once

#include "checkpoint/names.h"
#include "formats/safetensors.h"
#include "params/store.h"

namespace megalith {

// Holds its staging memory, from the workspace's scratch and host arenas, for as long as it lives.
class Transfer {
 public:
  explicit Transfer(Workspace& workspace);

  // Fills the rows of `param` that `layout` names, converting the type.
  void upload(const StoredTensor& stored, const NamedTensor& layout, Tensor param);
  // Hands `sink` the bytes of the tensor that `layout` names, in param's type.
  void download(ConstTensor param, const NamedTensor& layout, const ByteSink& sink);

 private:
  void send(ConstTensor staged, Tensor to);
  ConstTensor fetch(ConstTensor from);

  Queue& queue_;
  Arena::Scope device_scope_, host_scope_;
  Tensor device_, host_;
};

}  // namespace megalith
