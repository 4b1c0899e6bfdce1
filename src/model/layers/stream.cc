#include "model/layers/stream.h"

namespace megalith {
namespace {

// The rank that is `steps` further round the ring.
Partition along(Partition from, int steps) {
  return {(from.index + steps + from.count) % from.count, from.count};
}

Tensor with_own_rows(const Pass& pass, ConstTensor x) {
  const Tensor whole =
      pass.scratch.take(x.type(), {pass.local_tokens.count * x.rows(), x.columns()});
  pass.run(op::Copy{x, whole.part(pass.local_tokens)});
  return whole;
}

}  // namespace

AllGatheredRows::AllGatheredRows(const Pass& pass, ConstTensor x) : queue_(pass.queue), whole_(x) {
  if (pass.local_tokens.count == 1) return;
  const Tensor whole = with_own_rows(pass, x);
  whole_ = whole;
  arrival_ = pass.tensor.start(collective::AllGather{whole}, pass.queue);
}

ConstScaled all_gather_rows(const Pass& pass, const ConstScaled& x,
                            const std::function<void(Partition, const ConstScaled&)>& consume) {
  const Partition me = pass.local_tokens;
  // Vector scales arrive as one part for each rank, and so each rank's rows are a matmul.
  const bool in_parts = x.scaling == Scaling::kVector;
  const ConstTensor scales = in_parts ? AllGatheredRows(pass, x.scales).get() : x.scales;
  if (me.count == 1 || !pass.overlap) {
    const ConstScaled whole(AllGatheredRows(pass, x.values).get(), scales, x.scaling);
    for (Partition part{0, in_parts ? me.count : 1}; part.index < part.count; ++part.index)
      consume(part, whole.part(part));
    return whole;
  }
  const Tensor values = with_own_rows(pass, x.values);
  const ConstScaled whole(values, scales, x.scaling);
  std::vector<AsyncWork> arrivals(me.count);
  for (int step = 1; step < me.count; ++step) {
    const Partition from = along(me, -step);
    arrivals[step] = pass.tensor.start(
        collective::SendRecv{x.values, along(me, step).index, values.part(from), from.index},
        pass.queue);
  }
  for (int step = 0; step < me.count; ++step) {
    arrivals[step].join(pass.queue);
    consume(along(me, -step), whole.part(along(me, -step)));
  }
  return whole;
}

void reduce_rows(const Pass& pass, Tensor y, const std::function<void(Partition, Tensor)>& produce,
                 const std::function<void()>& meanwhile) {
  const Arena::Scope scope(pass.scratch);
  const Partition me = pass.tensor.place();
  AsyncWork sum;  // A group's collectives finish in order, so only the last is waited for.
  const auto start = [&](const Collective& c) { sum = pass.tensor.start(c, pass.queue); };
  const auto finish = [&] {
    meanwhile();
    sum.join(pass.queue);
  };

  if (pass.local_tokens.count == 1) {
    for (Partition part{0, pass.overlap ? me.count : 1}; part.index < part.count; ++part.index) {
      produce(part, y.part(part));
      start(collective::AllReduce{y.part(part)});
    }
    return finish();
  }

  const Tensor terms = pass.temporary(y.columns());
  if (!pass.overlap) {
    produce({}, terms);
    start(collective::ReduceScatter{terms});
    finish();
    return pass.run(op::Copy{terms.part(me), y});
  }

  // Each rank is sent the partial result for its tokens as soon as that is computed. This rank's
  // own tokens are computed last.
  const Tensor arrived = pass.temporary(y.columns());
  for (int step = 1; step < me.count; ++step) {
    const Partition to = along(me, step), from = along(me, -step);
    produce(to, terms.part(to));
    start(collective::SendRecv{terms.part(to), to.index, arrived.part(from), from.index});
  }
  produce(me, y);
  finish();
  for (int step = 1; step < me.count; ++step) {
    pass.run(op::DropoutAdd{.branch = arrived.part(along(me, -step)), .residual = y, .out = y});
  }
}

}  // namespace megalith
