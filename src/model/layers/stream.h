// The tensor-parallel collectives between the residual stream and the sharded linear layers.
// A column-parallel layer needs every token's row, and a row-parallel layer leaves partial results
// to be summed. With sequence parallelism each rank holds only its own tokens' rows of the stream,
// and otherwise it holds all rows. With one tensor rank, nothing here costs anything.
#pragma once

#include "model/unit.h"

namespace megalith {

// Starts an all-gather of a residual-stream tensor into the scratch arena. get() waits for it.
class AllGatheredRows {
 public:
  AllGatheredRows(const Pass& pass, ConstTensor x);
  ConstTensor get() {
    arrival_.join(queue_);
    return whole_;
  }

 private:
  Queue& queue_;
  ConstTensor whole_;
  AsyncWork arrival_;
};

// All-gathers the residual-stream tensor x and calls consume(tokens, rows) on it. With overlap,
// consume() is called for each rank's tokens while the next rank's are in flight. Returns all the
// rows, which lie in the scratch arena. If x has a tensor scale, every rank must have the same.
ConstScaled all_gather_rows(
    const Pass& pass, const ConstScaled& x,
    const std::function<void(Partition tokens, const ConstScaled& rows)>& consume);

// Sets the residual-stream tensor y to the sum over the tensor ranks of what produce(tokens, rows)
// writes. With overlap, produce() is called for each rank's tokens while the previous result is in
// flight. meanwhile() overlaps the reduction.
void reduce_rows(
    const Pass& pass, Tensor y, const std::function<void(Partition tokens, Tensor rows)>& produce,
    const std::function<void()>& meanwhile = [] {});

}  // namespace megalith
