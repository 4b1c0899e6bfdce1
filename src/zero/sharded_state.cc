#include "zero/sharded_state.h"

#include "zero/fp8_weights.h"

namespace megalith {

ShardedState::ShardedState(const ParamStore& params, const Mesh& mesh)
    : weights(params, mesh),
      gradients(params, mesh),
      params_(params),
      mesh_(mesh),
      host_scalars_(params.workspace().host.take(DType::kF32, 8)),
      scalars_(params.workspace().state.take(DType::kF32, 8)) {}

void ShardedState::queue_update(const Update& update, ConstTensor loss_scale, Tensor norm) {
  Workspace& workspace = params_.workspace();
  Queue& queue = workspace.queue();
  const Arena::Scope scope(workspace.scratch), host_scope(workspace.host);
  const Tensor squares = workspace.scratch.take_like(norm);
  Tensor factor = workspace.scratch.take_like(norm);

  weights.wait_for_transfers();  // No copy may still be reading what the update writes.
  queue.run(op::Fill{squares});
  gradients.finish(squares);
  mesh_.all().run(collective::AllReduce{squares}, queue);
  queue.run(op::ClipFactor{squares, loss_scale, float(update.adam.max_norm), norm, factor});

  const bool offloaded = mesh_.layout().offload_optimizer;
  if (!workspace.is_dry()) {
    const auto scalars = host_scalars_.host<op::AdamW::StepScalars>();
    scalars[0] = update.scalars(update.learning_rate);
    scalars[1] = update.scalars(update.decoupled_rate.value_or(0));
  }
  if (!offloaded) {
    queue.run(op::Copy{host_scalars_, scalars_});
  } else {
    const Tensor on_host = workspace.host.take_like(factor);
    queue.run(op::Copy{std::exchange(factor, on_host), on_host});
    queue.wait();
  }
  const auto decoupled = [&](const BucketLayout& bucket) {
    if (!update.decoupled_rate) return std::vector<Span>();
    return update.decoupled_spans ? update.decoupled_spans(bucket)
                                  : params_.table().spans(bucket, &ParamSpec::is_vocabulary);
  };
  const auto step = [&](const Bucket& bucket) {
    queue_adamw(offloaded ? workspace.host_queue() : queue, bucket, update.adam, factor,
                offloaded ? host_scalars_ : scalars_, decoupled(*bucket.layout));
  };
  // The FP8 weights come first, so that their ranks agree on scales before any gather is in the
  // way.
  for (const Bucket& bucket : params_.buckets()) {
    if (bucket.layout->is_trained_fp8()) step(bucket);
  }
  queue_fp8_weights(params_, mesh_);
  for (const Bucket& bucket : params_.buckets()) {
    if (bucket.layout->frozen()) continue;
    if (!bucket.layout->is_trained_fp8()) {
      if (!offloaded) weights.wait_until_writable(bucket);
      step(bucket);
    }
    weights.publish(bucket);
  }
}

void ShardedState::queue_first_weights() {
  weights.invalidate();
  queue_fp8_weights(params_, mesh_);
  for (const Bucket& bucket : params_.buckets()) {
    if (bucket.layout->is_trained_fp8()) weights.publish(bucket);
  }
}

}  // namespace megalith
