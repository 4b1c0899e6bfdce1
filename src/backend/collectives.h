// The collective operations, as plain values. The ranks give equal shapes and types.
#pragma once

#include <variant>

#include "tensor/tensor.h"

namespace megalith {
namespace collective {

// Every rank ends with the same bits: the sum. fp32, bf16 or fp16.
struct AllReduce {
  Tensor values;
  bool maximum = false;  // The largest value instead. fp32, with no NaNs.
};

// The rows are split into one equal part for each rank. A rank's own part becomes the sum of that
// part over the ranks, and its other parts become undefined.
struct ReduceScatter {
  Tensor whole;
};

// The rows are split as in ReduceScatter. Each rank supplies its own part and receives the others.
// Any type.
struct AllGather {
  Tensor whole;
};

// A point-to-point send and receive at once. Either tensor may be absent. A send may block until
// the peer has started the matching receive. Any type.
struct SendRecv {
  ConstTensor out;
  int to = 0;
  Tensor in;
  int from = 0;
};

// The rows of both tensors are split as in ReduceScatter. Part j of rank i's `out` becomes part i
// of rank j's `in`. Any type. The two may not overlap.
struct AllToAll {
  ConstTensor out;
  Tensor in;
};

}  // namespace collective

using Collective = std::variant<collective::AllReduce, collective::ReduceScatter,
                                collective::AllGather, collective::SendRecv, collective::AllToAll>;

}  // namespace megalith
