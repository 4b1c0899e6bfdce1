// Runs the operations of backend/by_element.h and backend/soft_merge.h, with a thread for each
// element.
#include "backend/by_element.h"
#include "backend/cuda/device.cuh"
#include "backend/soft_merge.h"

namespace megalith::cuda {
namespace {

template <typename Row, typename Kernel>
__global__ void compute_element(const Kernel kernel, const Shape extent) {
  if (global_thread() >= extent.size()) return;
  kernel.template compute<Row>(global_thread() / extent.columns(),
                               global_thread() % extent.columns());
}

template <typename Kernel>
void for_each_element(const Kernel& kernel, DType type, Stream& stream) {
  const Shape extent = kernel.extent();
  with_aligned_rows(type, [&]<typename Row>() {
    launch(stream, compute_element<Row, Kernel>, {ceil_div(extent.size(), kBlock)}, kernel, extent);
  });
}

}  // namespace

void execute(const op::AttentionSinks& op, Stream& stream) {
  for_each_element(by_element::Sinks{op}, op.sinks.type(), stream);
}

void execute(const op::AttentionSinksBackward& op, Stream& stream) {
  for_each_element(by_element::SinksBackward{op}, op.d_out.type(), stream);
}

void execute(const op::JoinLatentHeads& op, Stream& stream) {
  for_each_element(by_element::LatentHeads{op}, op.qkv.type(), stream);
}

void execute(const op::ExpertBias& op, Stream& stream) {
  for_each_element(by_element::Bias{op}, op.x.type(), stream);
}

void execute(const op::ExpertBiasBackward& op, Stream& stream) {
  for_each_element(by_element::BiasGradient{op}, op.forward.x.type(), stream);
  for_each_element(by_element::BiasWeightGradient{op}, op.forward.x.type(), stream);
}

void execute(const op::ScaleLastChannel& op, Stream& stream) {
  for_each_element(soft_merge::LastChannels{op}, op.qkv.type(), stream);
}

void execute(const op::SoftMerge& op, Stream& stream) {
  for_each_element(soft_merge::Gates{op}, op.qkv.type(), stream);
  for_each_element(soft_merge::Shares{op}, op.qkv.type(), stream);
  for_each_element(soft_merge::Tallies{op}, op.qkv.type(), stream);
  for_each_element(soft_merge::Means{op}, op.qkv.type(), stream);
}

void execute(const op::SoftMergeBackward& op, Stream& stream) {
  for_each_element(soft_merge::Terms{op}, op.d_qkv.type(), stream);
  for_each_element(soft_merge::Gradients{op}, op.d_qkv.type(), stream);
}

}  // namespace megalith::cuda
