#include "optim/adamw.h"

namespace megalith {

void queue_update(const ParamStore& params, const Update& update, ConstTensor loss_scale,
                  Tensor norm, Workspace& workspace) {
  Queue& queue = workspace.queue();
  const Arena::Scope scope(workspace.scratch);
  const Tensor squares = workspace.scratch.take_like(norm);
  const Tensor factor = workspace.scratch.take_like(norm);

  queue.run(op::Fill{squares});
  for (int unit = 0; unit < params.units(); ++unit) {
    queue.run(op::Sum{params.flat(unit, Role::kGradient), squares, /*squares=*/true});
  }
  queue.run(op::ClipFactor{squares, loss_scale, float(update.adam.max_norm), norm, factor});

  const auto step = [&](int unit, int64_t first, int64_t end, double weight_decay) {
    const auto part = [&](Role role) { return params.flat(unit, role).slice(first, end - first); };
    if (first == end) return;
    queue.run(op::AdamW{.gradient = part(Role::kGradient),
                        .master = part(Role::kMaster),
                        .mean = part(Role::kMean),
                        .variance = part(Role::kVariance),
                        .weight = params.type() == DType::kF32 ? Tensor() : part(Role::kWeight),
                        .factor = factor,
                        .learning_rate = update.learning_rate,
                        .beta1 = update.adam.beta1,
                        .beta2 = update.adam.beta2,
                        .epsilon = update.adam.epsilon,
                        .weight_decay = weight_decay,
                        .step = update.step});
  };
  for (int unit = 0; unit < params.units(); ++unit) {
    const UnitLayout& layout = params.layout(unit);
    step(unit, 0, layout.decayed, update.weight_decay);
    step(unit, layout.decayed, layout.trainable, 0);
  }
}

}  // namespace megalith
