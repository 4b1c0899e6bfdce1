#include "train/step_runner.h"

#include <functional>
#include <numeric>

#include "base/timeline.h"
#include "train/metrics/router_metrics.h"

namespace megalith {

StepRunner::StepRunner(const Model& model, StepShape shape)
    : model_(model),
      workspace_(model.workspace()),
      shape_(std::move(shape)),
      shards_(model.params(), model.mesh()),
      amax_history_(model),
      choice_bias_(model, shape_.router_losses.value_or(RouterLosses()).bias_rate),
      consensus_(model.mesh().world()),
      samples_(shape_.micro_batch) {
  const auto column = [&](DType type) {
    return workspace_.host.take(type, own_samples(shape_.global_batch) * shape_.sequence_length);
  };
  const int64_t sums =
      shape_.router_losses ? RouterSums::kAligned + RouterSums::size_for(model.spec()) : 2;
  const auto scalars = [&](Arena& arena) {
    return Scalars{arena.take(DType::kF32, 1), arena.take(DType::kI32, 1),
                   arena.take(DType::kF32, 1), arena.take(DType::kF32, sums)};
  };
  using enum DType;
  staged_ = {column(kI32), column(kI32), column(kI32), column(kI32),
             column(kF32), column(kI32), column(kI32)};
  losses_ = column(kF32);
  host_ = scalars(workspace_.host);
  device_ = scalars(workspace_.state);
  if (shape_.dpo_beta)
    pairs_.emplace(workspace_, *shape_.dpo_beta, shape_.sequence_length, shape_.micro_batch,
                   own_samples(shape_.global_batch));
  if (shape_.dmc)
    merges_.emplace(model, *shape_.dmc, shape_.sequence_length, own_samples(shape_.global_batch));
}

RouterSums StepRunner::router_sums(const Scalars& scalars) const {
  if (!shape_.router_losses) return {};
  return {scalars.sums.slice(RouterSums::kAligned, scalars.sums.size() - RouterSums::kAligned),
          model_.spec().layers()};
}

int64_t StepRunner::own_samples(int64_t global_batch) const {
  return ceil_div(global_batch, model_.mesh().layout().data);
}

void StepRunner::load_batch(const Dataset& data, int64_t first, int64_t samples, double loss_scale,
                            std::optional<double> divisor) {
  const int64_t length = shape_.sequence_length;
  const MeshCoordinate& place = model_.mesh().place();
  // All ranks must run the same number of micro-batches, and a pipeline needs a number that it was
  // planned for. So an evaluation's last batch is padded with samples of weight 0.
  const bool planned = std::ranges::count(shape_.smaller_batches, samples) > 0;
  samples_ = own_samples(place.stage.count == 1 || planned ? samples : shape_.global_batch);
  // On a GPU, a smaller micro-batch would need new cuBLASLt and cuDNN plans.
  if (workspace_.is_on_gpu())
    samples_ = std::min(round_up(samples_, shape_.micro_batch), own_samples(shape_.global_batch));
  first_sample_ = place.data.index * samples_;
  const int64_t real = std::clamp<int64_t>(samples - first_sample_, 0, samples_);
  for (const Tensor all :
       {staged_.tokens, staged_.labels, staged_.positions, staged_.first_key, staged_.weights}) {
    std::ranges::fill(all.slice(real * length, (samples_ - real) * length).host<char>(), 0);
  }
  if (pairs_) pairs_->clear();
  consensus_.attempt([&] {
    const Timeline::Mark mark("Wait for data");
    for (int64_t i = 0; i < real; ++i) {
      const auto ids = [&](Tensor all) { return all.slice(i * length, length).host<int32_t>(); };
      data.read(first + first_sample_ + i,
                {.tokens = ids(staged_.tokens),
                 .labels = ids(staged_.labels),
                 .positions = ids(staged_.positions),
                 .first_key = ids(staged_.first_key),
                 .weights = staged_.weights.slice(i * length, length).host<float>(),
                 .pairs = pairs_ ? pairs_->row(i) : nullptr});
    }
  });

  // Dividing here makes the loss a mean over the global batch, however that is divided.
  const std::span<float> weights = staged_.weights.slice(0, samples_ * length).host<float>();
  if (merges_) merges_->stage(weights, staged_.first_key.host<int32_t>(), samples);
  const bool counts = place.tensor.index == 0 && place.context.index == 0 && place.stage.index == 0;
  const double own =
      pairs_ ? double(pairs_->count()) : std::accumulate(weights.begin(), weights.end(), 0.0);
  counted_ = divisor.value_or(consensus_.vote(counts ? own : 0));
  if (!pairs_) {
    for (float& weight : weights) weight = counted_ > 0 ? float(weight / counted_) : 0;
  }

  scored_.resize(ceil_div(samples_, shape_.micro_batch));
  for (int i = 0; i < std::ssize(scored_); ++i) {
    scored_[i] = keep_counted_tokens(i);
    if (!pairs_) continue;
    const std::span<const int32_t> tokens =
        staged_.scored_tokens.host<int32_t>().subspan(i * shape_.micro_batch * length);
    pairs_->stage(i, tokens.first(scored_[i] < tokens_of(i).size() ? scored_[i] : 0), counted_);
  }

  packed_ = shape_.packed ||
            std::ranges::any_of(staged_.first_key.slice(0, samples_ * length).host<int32_t>(),
                                [](int32_t key) { return key != 0; });
  host_.loss_scale.host<float>()[0] = float(loss_scale);
}

const Schedule& StepRunner::schedule(int64_t samples, bool backward) {
  const int64_t micro_batches = ceil_div(samples, shape_.micro_batch);
  const auto [entry, fresh] = schedules_.try_emplace({micro_batches, backward});
  if (fresh) {
    entry->second = schedule_for(model_.spec(), model_.mesh().layout(),
                                 model_.mesh().place().stage.index, int(micro_batches), backward);
  }
  return entry->second;
}

Span StepRunner::all_tokens_of(int micro_batch) const {
  const int64_t first = micro_batch * shape_.micro_batch,
                end = std::min(first + shape_.micro_batch, samples_);
  return {first * shape_.sequence_length, end * shape_.sequence_length};
}

// Moves the labels and weights of the counted tokens to the front of a staged micro-batch. Returns
// how many the head is to score, which is rounded up so that its matmuls have few shapes.
int64_t StepRunner::keep_counted_tokens(int micro_batch) const {
  constexpr int64_t kMultiple = 32;
  const int64_t size = tokens_of(micro_batch).size();
  // The context ranks gather the losses of DPO's answers, token for token.
  if (pairs_ && model_.mesh().layout().context > 1) return size;
  const auto own = [&](Tensor all) { return all.slice(tokens_of(micro_batch).first, size); };
  const auto weights = own(staged_.weights).host<float>();
  const auto labels = own(staged_.labels).host<int32_t>();
  const auto tokens = own(staged_.scored_tokens).host<int32_t>();
  const auto rows = own(staged_.scored_rows).host<int32_t>();
  const int64_t counted = size - std::ranges::count(weights, 0.0F);
  const int64_t scored = std::clamp(round_up(counted, kMultiple), std::min(kMultiple, size), size);
  if (scored == size) return size;

  for (int32_t token = 0, row = 0; token < size; ++token) {
    rows[token] = weights[token] != 0 ? row : -1;
    if (rows[token] < 0) continue;
    tokens[row] = token;
    labels[row] = labels[token];
    weights[row++] = weights[token];
  }
  std::ranges::fill(tokens.subspan(counted), -1);
  std::ranges::fill(weights.subspan(counted), 0);
  return scored;
}

Batch StepRunner::take_batch(const StepDropout* dropout, int micro_batch, Arena& arena,
                             bool upload) const {
  const Span all = all_tokens_of(micro_batch), own = tokens_of(micro_batch);
  const int64_t count = own.size();
  const StepDropout drawn = dropout ? *dropout : StepDropout();
  // Allocates each tensor at its full size, so that the memory plan holds for any data. The result
  // is absent if `used` is 0.
  const auto take_of = [&](Span tokens, Tensor staged, int64_t used) {
    const Tensor tensor = arena.take(staged.type(), tokens.size()).slice(0, used);
    if (used == 0) return Tensor();
    if (upload) workspace_.queue().run(op::Copy{staged.slice(tokens.first, used), tensor});
    return tensor;
  };
  const auto take = [&](Tensor staged, int64_t used) { return take_of(own, staged, used); };
  const int64_t scored = scored_.empty() ? count : scored_[micro_batch];
  return {.sequence_length = shape_.sequence_length,
          .tokens = take(staged_.tokens, count),
          .positions = take(staged_.positions, count),
          .first_key = take_of(all, staged_.first_key, packed_ ? all.size() : 0),
          .host_first_key = packed_ ? staged_.first_key.slice(all.first, all.size()) : Tensor(),
          .scored_tokens = take(staged_.scored_tokens, scored < count ? scored : 0),
          .scored_rows = take(staged_.scored_rows, scored < count ? count : 0),
          .labels = take(staged_.labels, scored),
          .weights = take(staged_.weights, scored),
          .losses = arena.take(DType::kF32, count).slice(0, scored),
          .correct = pairs_ ? Tensor() : arena.take(DType::kF32, count).slice(0, scored),
          .temperature = shape_.temperature,
          .z_loss = shape_.z_loss,
          .reweigh = pairs_
                         ? pairs_->take(micro_batch, arena, upload ? &workspace_.queue() : nullptr)
                         : nullptr,
          .loss_scale = device_.loss_scale,
          .dropout = drawn.dropout,
          .training = dropout != nullptr,
          .seed = drawn.seed,
          .step = dropout ? device_.step : Tensor(),
          .first_token = first_sample_ * shape_.sequence_length + own.first,
          .delayed = dropout ? amax_history_.for_step() : DelayedAmax(),
          .router_losses = shape_.router_losses.value_or(RouterLosses()),
          .router_sums = router_sums(device_),
          .dmc = merges_ ? merges_->take(own, arena, upload) : DmcBatch()};
}

bool StepRunner::run(const StepDropout* dropout, bool by_sample) {
  Queue& queue = workspace_.queue();
  queue.run(op::Copy{host_.loss_scale, device_.loss_scale});
  if (dropout) {
    if (!workspace_.is_dry()) host_.step.host<uint32_t>()[0] = dropout->step;
    queue.run(op::Copy{host_.step, device_.step});
  }
  queue.run(op::Fill{device_.sums});
  queue.run(op::Fill{device_.norm});
  if (pairs_) pairs_->begin(queue);
  if (merges_) merges_->begin();

  const bool backward = has_run_backward_ = dropout != nullptr;
  PipelineExecutor::Work work{.schedule = schedule(samples_, backward),
                              .micro_batches = int(ceil_div(samples_, shape_.micro_batch)),
                              .backward = backward,
                              .recomputed = shape_.recomputed,
                              .tokens = [this](int index) { return tokens_of(index).size(); },
                              .batch = std::bind_front(&StepRunner::take_batch, this, dropout),
                              .loss = device_.sums.slice(0, 1),
                              .accuracy = device_.sums.slice(1, 1)};
  if (by_sample) {
    work.on_scored = [&](const Batch& batch) {
      const int64_t first = batch.first_token - first_sample_ * shape_.sequence_length;
      queue.run(op::Copy{batch.losses, losses_.slice(first, batch.losses.size())});
    };
  }
  // Every step allocates for the most demanding schedule, so that any step shows the peak memory.
  const auto leave_room = [&](const Schedule& other) {
    work.slots = std::max(work.slots, other.slots);
    work.ports = std::max(work.ports, other.ports);
  };
  leave_room(work.schedule);
  if (model_.mesh().layout().pipeline > 1) {
    leave_room(schedule(own_samples(shape_.global_batch), backward));
    for (const int64_t batch : shape_.smaller_batches) {
      leave_room(schedule(own_samples(batch), backward));
    }
  }
  return PipelineExecutor(model_, shards_, work).run();
}

bool StepRunner::queue_loss(bool by_sample) { return run(nullptr, by_sample); }

bool StepRunner::queue_gradients(const StepDropout& dropout) { return run(&dropout); }

void StepRunner::queue_update(const Update& update) {
  amax_history_.queue_update();
  shards_.queue_update(merges_ ? merges_->with_decision_rate(update) : update, device_.loss_scale,
                       device_.norm);
  has_updated_ = true;
}

StepResult StepRunner::finish() {
  Queue& queue = workspace_.queue();
  // The tensor ranks all found the same losses.
  if (model_.mesh().place().tensor.index > 0) queue.run(op::Fill{device_.sums});
  model_.mesh().all().run(collective::AllReduce{device_.sums}, queue);
  queue.run(op::Copy{device_.sums, host_.sums});
  queue.run(op::Copy{device_.norm, host_.norm});
  if (pairs_) pairs_->end(model_.mesh(), queue);
  if (merges_) merges_->end();
  queue.wait();
  const double norm = host_.norm.host<float>()[0];
  if (std::exchange(has_updated_, false) && std::isfinite(norm))
    choice_bias_.update(router_sums(host_));
  if (pairs_) return {pairs_->loss(), counted_, norm, std::nullopt, pairs_->metrics()};
  Metrics metrics = merges_ ? merges_->metrics(has_run_backward_) : Metrics();
  if (has_run_backward_)
    std::ranges::move(router_metrics(model_.spec(), router_sums(host_)),
                      std::back_inserter(metrics));
  return {host_.sums.host<float>()[0], counted_, norm, host_.sums.host<float>()[1], metrics};
}

void StepRunner::each_sample_loss(const std::function<void(int64_t, double, double)>& visit) const {
  const MeshCoordinate& place = model_.mesh().place();
  if (place.tensor.index > 0 || place.stage.index < place.stage.count - 1) return;
  const int64_t length = shape_.sequence_length;
  std::vector<std::pair<double, double>> sums(samples_);
  for (int i = 0; i < std::ssize(scored_); ++i) {
    const int64_t first = tokens_of(i).first;
    for (int64_t row = first; row < first + scored_[i]; ++row) {
      const float weight = staged_.weights.host<float>()[row];
      if (weight == 0) continue;
      const int64_t token = scored_[i] < tokens_of(i).size()
                                ? first + staged_.scored_tokens.host<int32_t>()[row]
                                : row;
      sums[token / length].first += losses_.host<float>()[row];
      sums[token / length].second += weight;
    }
  }
  for (int64_t sample = first_sample_; const auto& [loss, weight] : sums) {
    if (weight > 0) visit(sample, loss * counted_, weight * counted_);
    ++sample;
  }
}

void StepRunner::wait_for_transfers() {
  shards_.weights.wait_for_transfers();
  workspace_.queue().wait();
}

}  // namespace megalith
