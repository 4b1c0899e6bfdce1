// Softmax, loss and gradient, with a block for each row of logits: one pass to read, one to write.
#include "backend/cuda/device.cuh"

namespace megalith::cuda {
namespace {

// Few rows are then in flight at once, so that the second pass finds its row in the L2 cache.
constexpr int kLossBlock = 1024;

template <typename Row>
__global__ void __launch_bounds__(kLossBlock) cross_entropy(const op::CrossEntropy op) {
  const int64_t row = blockIdx.x;
  const Row logits(op.logits, row);
  const Parts mine{op.logits.columns(), threadIdx.x, blockDim.x};
  const auto masked = [&](Part p) {
    const Eight values = logits[p];
    return eight([&](int i) { return p.at + i < op.vocab ? values[i] : -INFINITY; });
  };
  // Read before the barriers below, since another thread overwrites it after them.
  const int32_t label = id_at(op.labels, row);
  const float chosen = logits.at(label), weight = float_at(op.weights, row);

  // A running softmax. The start is finite, so that a thread with no logits adds 0 and not NaN.
  float largest = -1e30F, total = 0;
  for (const Part p : mine) {
    const Eight x = masked(p);
    const float before = largest;
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, x[i]);
    total = total * __expf(before - largest) +
            sum_of(eight([&](int i) { return __expf(x[i] - largest); }));
  }
  const float shift = block_max(largest);
  total = block_sum(total * __expf(largest - shift));
  if (threadIdx.x == 0) float_at(op.losses, row) = weight * (logf(total) + (shift - chosen));
  if (!op.loss_scale) return;

  const float scale = weight * float_at(op.loss_scale), inverse = 1 / total;
  for (const Part p : mine) {
    const Eight x = masked(p);
    logits.set(p, eight([&](int i) {
                 return (__expf(x[i] - shift) * inverse - (p.at + i == label ? 1.0F : 0.0F)) *
                        scale;
               }));
  }
}

}  // namespace

void execute(const op::CrossEntropy& op, Stream& stream) {
  const int64_t columns = op.logits.columns();
  const int threads = int(std::min<int64_t>(kLossBlock, round_up(ceil_div(columns, 8), kWarp)));
  with_rows(op.logits.type(), aligned({columns}, {op.logits}), [&]<typename Row>() {
    launch(stream, cross_entropy<Row>, {op.logits.rows(), threads}, op);
  });
}

}  // namespace megalith::cuda
