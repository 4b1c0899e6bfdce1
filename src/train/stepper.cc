#include "train/stepper.h"

#include <numeric>

#include "base/interrupt.h"

namespace megalith {

Stepper::Stepper(const Model& model, const StepShape& shape)
    : model_(model), workspace_(model.workspace()), shape_(shape), samples_(shape.micro_batch) {
  const auto column = [&](DType type) {
    return workspace_.host.take(type, shape.global_batch * shape.sequence_length);
  };
  const auto scalars = [](Arena& arena) {
    return Scalars{arena.take(DType::kF32, 1), arena.take(DType::kF32, 1),
                   arena.take(DType::kF32, 1)};
  };
  using enum DType;
  staged_ = {column(kI32), column(kI32), column(kI32), column(kI32), column(kF32)};
  host_ = scalars(workspace_.host);
  device_ = scalars(workspace_.state);
}

void Stepper::stage(const Dataset& data, int64_t first, int64_t samples, double loss_scale) {
  const int64_t length = shape_.sequence_length;
  for (int64_t i = 0; i < samples; ++i) {
    const auto ids = [&](Tensor all) { return all.slice(i * length, length).host<int32_t>(); };
    data.read(first + i, {.tokens = ids(staged_.tokens),
                          .labels = ids(staged_.labels),
                          .positions = ids(staged_.positions),
                          .first_key = ids(staged_.first_key),
                          .weights = staged_.weights.slice(i * length, length).host<float>()});
  }
  // Dividing here makes the loss a mean over the global batch, however that is cut up.
  const std::span<float> weights = staged_.weights.slice(0, samples * length).host<float>();
  counted_ = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (float& weight : weights) weight = counted_ > 0 ? float(weight / counted_) : 0;

  packed_ = std::ranges::any_of(staged_.first_key.slice(0, samples * length).host<int32_t>(),
                                [](int32_t key) { return key != 0; });
  samples_ = samples;
  host_.loss_scale.host<float>()[0] = float(loss_scale);
}

template <typename Body>
bool Stepper::for_each_micro_batch(const Body& body) {
  Queue& queue = workspace_.queue();
  Arena& slot = workspace_.activations;
  queue.run(op::Copy{host_.loss_scale, device_.loss_scale});
  queue.run(op::Fill{device_.loss});
  queue.run(op::Fill{device_.norm});

  for (int64_t sample = 0; sample < samples_; sample += shape_.micro_batch) {
    if (sample > 0 && interrupt_signal()) return false;
    const Arena::Scope scope(slot);
    const int64_t first = sample * shape_.sequence_length;
    const int64_t count = std::min(shape_.micro_batch, samples_ - sample) * shape_.sequence_length;
    const auto upload = [&](Tensor staged) {
      const Tensor tensor = slot.take(staged.type(), count);
      queue.run(op::Copy{staged.slice(first, count), tensor});
      return tensor;
    };
    const Tensor first_key = upload(staged_.first_key);  // Always, so that the plan has room.
    Batch batch{.sequence_length = shape_.sequence_length,
                .tokens = upload(staged_.tokens),
                .positions = upload(staged_.positions),
                .first_key = packed_ ? first_key : Tensor(),
                .labels = upload(staged_.labels),
                .weights = upload(staged_.weights),
                .losses = slot.take(DType::kF32, count),
                .loss_scale = device_.loss_scale,
                .first_token = first};
    body(batch, slot);
    queue.run(op::Sum{batch.losses, device_.loss});
  }
  return true;
}

bool Stepper::queue_loss() {
  return for_each_micro_batch([&](const Batch& batch, Arena& slot) {
    const ConstTensor x = model_.infer(batch, slot);
    model_.call(model_.head_index(), batch, slot,
                [&](const Unit& head, const Pass& pass) { head.forward(pass, x, {}); });
  });
}

bool Stepper::queue_gradients(const StepNoise& noise) {
  return for_each_micro_batch([&](Batch& batch, Arena& slot) {
    batch.dropout = noise.dropout;
    batch.seed = noise.seed;
    batch.step = noise.step;
    forward_and_backward(batch, slot);
  });
}

void Stepper::forward_and_backward(const Batch& batch, Arena& slot) const {
  const int head = model_.head_index();
  const auto recomputes = [&](int index) { return index >= 1 && index <= shape_.recomputed; };
  const auto forward = [&](int index, ConstTensor x, Tensor y) {
    model_.call(index, batch, slot,
                [&](const Unit& unit, const Pass& pass) { unit.forward(pass, x, y); });
  };

  // The slot is a stack. A unit's input lies under what the unit keeps, which begins at its mark.
  Tensor dy = model_.take_stream(batch, slot), dx = model_.take_stream(batch, slot);
  std::vector<Tensor> inputs{Tensor()};
  std::vector<int64_t> marks;
  for (int index = 0; index < head; ++index) {
    inputs.push_back(model_.take_stream(batch, slot));
    marks.push_back(slot.used());
    forward(index, inputs[index], inputs[index + 1]);
    if (recomputes(index)) slot.rewind(marks[index]);
  }
  marks.push_back(slot.used());

  for (int index = head; index >= 0; --index) {
    if (recomputes(index)) {
      slot.rewind(marks[index]);
      forward(index, inputs[index], inputs[index + 1]);
    }
    slot.rewind(marks[index]);
    model_.call(index, batch, slot, [&](const Unit& unit, const Pass& pass) {
      unit.backward(pass, inputs[index], dy, dx);
    });
    std::swap(dy, dx);
  }
}

void Stepper::queue_update(const Update& update) {
  megalith::queue_update(model_.params(), update, device_.loss_scale, device_.norm, workspace_);
}

StepResult Stepper::finish() {
  Queue& queue = workspace_.queue();
  queue.run(op::Copy{device_.loss, host_.loss});
  queue.run(op::Copy{device_.norm, host_.norm});
  queue.wait();
  return {.loss = host_.loss.host<float>()[0],
          .tokens = counted_,
          .grad_norm = host_.norm.host<float>()[0]};
}

}  // namespace megalith
