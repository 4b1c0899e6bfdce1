#include "model/cache/decoder.h"

#include <numeric>

namespace megalith {
namespace {

// The tokens in a pass: enough to amortise reading the weights, and few enough that a long prompt
// does not stall the other sequences.
constexpr int64_t kPassTokens = 512;

}  // namespace

Decoder::Decoder(const Model& model, const CacheOptions& options, std::function<void(int)> acquire)
    : model_(model),
      queue_(model.workspace().queue()),
      slot_(model.workspace().activations),
      acquire_(std::move(acquire)),
      cache_(model, options) {
  const int64_t tokens = std::clamp(kPassTokens, options.slots, options.slots * options.positions);
  const int64_t rows = options.slots + options.max_labels, vocab = model.spec().vocab;
  Arena& host = model.workspace().host;
  staged_ = host.take(DType::kI32, {kFields, tokens});
  seen_ = host.take(DType::kI32, {options.slots, ceil_div(vocab, 32)});
  if (options.takes_biases) biases_ = host.take(DType::kF32, {options.slots, vocab});
  if (options.max_labels > 0) {
    top_values_ = host.take(DType::kF32, rows * (1 + LogProbs::kMostAlternatives));
    top_ids_ = host.take(DType::kI32, rows * LogProbs::kMostAlternatives);
  }
  logits_ = options.arena_in(model.workspace()).take(DType::kF32, {rows, model.head().columns()});
}

Tensor Decoder::staged(Field field, int64_t count) const {
  return staged_.slice(field, 1).as(field >= kWeights ? DType::kF32 : DType::kI32, count);
}

Tensor Decoder::upload(Field field, int64_t count) const {
  const Tensor tensor = slot_.take_like(staged(field, count));
  queue_.run(op::Copy{staged(field, count), tensor});
  return tensor;
}

int64_t Decoder::fill_host_inputs(std::span<const DecodeInput> feeds) const {
  int64_t row = 0;
  for (const DecodeInput& feed : feeds) {
    const int64_t count = std::ssize(feed.tokens);
    const auto own = [&](Field field) {
      return staged(field, row + count).host<int32_t>().last(count);
    };
    const std::span<int32_t> indices = own(kIndices);
    std::iota(indices.begin(), indices.end(), cache_.tokens(feed.slot));
    std::ranges::copy(feed.positions.empty() ? indices : feed.positions, own(kPositions).begin());
    if (count > 0) model_.reach(std::ranges::max(own(kPositions)) + 1);
    for (int32_t& position : own(kPositions))
      position += int32_t(cache_.first_rotary_row(feed.slot));
    std::ranges::copy(feed.tokens, own(kTokens).begin());
    std::ranges::fill(own(kSlots), feed.slot);
    row += count;
  }
  return row;
}

void Decoder::fill_host_inputs(std::span<const SamplingInput> draws) const {
  for (int64_t row = 0; row < std::ssize(draws); ++row) {
    staged(kUniforms, row + 1).host<float>()[row] = draws[row].uniform;
    if (draws[row].bias) {
      const std::span<float> dense = biases_.slice(row, 1).host<float>();
      std::ranges::fill(dense, 0);
      for (const auto& [id, bias] : *draws[row].bias) dense[id] = bias;
    }
    if (draws[row].sampling.repetition_penalty == 1) continue;
    const std::span<uint32_t> words = seen_.slice(row, 1).host<uint32_t>();
    std::ranges::fill(words, 0);
    for (const int32_t id : draws[row].history) words[id / 32] |= 1U << id % 32;
  }
}

ConstTensor Decoder::queue_layers(int64_t count) {
  const CacheView view =
      cache_.begin({upload(kSlots, count), upload(kIndices, count), staged(kSlots, count)});
  const ConstTensor x = model_.infer({.sequence_length = count,
                                      .tokens = upload(kTokens, count),
                                      .positions = upload(kPositions, count),
                                      .cache = &view},
                                     slot_, acquire_);
  cache_.end();
  if (acquire_) acquire_(model_.head_index());
  return x;
}

void Decoder::queue_logits(int64_t count, int64_t wanted) {
  const Arena::Scope scope(slot_);
  const ConstTensor x = queue_layers(count);
  if (wanted == 0) return;
  const Tensor rows = upload(kLastRows, wanted), last = model_.take_hidden_states(wanted, slot_);
  const Tensor logits = logits_.slice(0, wanted);
  queue_.run(op::Embedding{x, rows, last});
  model_.call(model_.head_index(), {.sequence_length = wanted, .tokens = rows}, slot_,
              [&](const Unit&, const Pass& pass) { model_.head().logits(pass, last, logits); });
}

// Neighbours with equal settings share an operation.
void Decoder::queue_draws(std::span<const SamplingInput> draws, Tensor ids) {
  const int64_t count = std::ssize(draws);
  const Tensor uniforms = upload(kUniforms, count);
  for (int64_t first = 0, rows = 0; first < count; first += rows) {
    const SamplingInput& lead = draws[first];
    const auto is_alike = [&](const SamplingInput& other) {
      return other.sampling == lead.sampling && !other.bias == !lead.bias;
    };
    for (rows = 1; first + rows < count && is_alike(draws[first + rows]);) ++rows;
    const Arena::Scope of_rows(slot_);
    const auto upload_rows = [&](const Tensor& host) {
      const Tensor tensor = slot_.take_like(host.slice(first, rows));
      queue_.run(op::Copy{host.slice(first, rows), tensor});
      return tensor;
    };
    queue_.run(
        op::Sample{.sampling = lead.sampling,
                   .logits = logits_.slice(first, rows),
                   .seen = lead.sampling.repetition_penalty != 1 ? upload_rows(seen_) : Tensor(),
                   .uniforms = uniforms.slice(first, rows),
                   .odds = slot_.take(DType::kF32, {rows, model_.spec().vocab}),
                   .ids = ids.slice(first, rows),
                   .bias = lead.bias ? upload_rows(biases_) : Tensor()});
  }
  queue_.run(op::Copy{ids.slice(0, count), staged(kDrawn, count)});
}

// The drawn tokens become the first labels, without a visit to the host.
void Decoder::queue_results(std::span<const SamplingInput> draws, int64_t rows) {
  if (rows == 0) return;
  const Arena::Scope scope(slot_);
  const Tensor ids =
      rows > std::ssize(draws) ? upload(kLabels, rows) : slot_.take(DType::kI32, rows);
  if (!draws.empty()) queue_draws(draws, ids);
  if (top_ == 0) return;
  const op::LogProbabilities op{logits_.slice(0, rows), model_.spec().vocab, ids,
                                slot_.take(DType::kF32, {rows, 1 + top_}),
                                slot_.take(DType::kI32, {rows, top_})};
  queue_.run(op);
  queue_.run(op::Copy{op.values,
                      top_values_.slice(0, op.values.size()).as(DType::kF32, op.values.shape())});
  queue_.run(op::Copy{op.top_ids,
                      top_ids_.slice(0, op.top_ids.size()).as(DType::kI32, op.top_ids.shape())});
}

void Decoder::queue_losses(int64_t count) {
  const Arena::Scope scope(slot_);
  const ConstTensor x = queue_layers(count), labels = upload(kLabels, count);
  const Batch batch{.sequence_length = count,
                    .tokens = labels,
                    .labels = labels,
                    .weights = upload(kWeights, count),
                    .losses = slot_.take(DType::kF32, count)};
  model_.call(model_.head_index(), batch, slot_,
              [&](const Unit& head, const Pass& pass) { head.forward(pass, x, {}); });
  queue_.run(op::Copy{batch.losses, staged(kLosses, count)});
}

void Decoder::run(std::span<const DecodeInput> feeds, std::span<const SamplingInput> draws,
                  int64_t top) {
  const std::span<int32_t> rows = staged(kLastRows, max_tokens()).host<int32_t>(),
                           labels = staged(kLabels, max_tokens()).host<int32_t>();
  const int64_t last = std::ranges::count(feeds, true, &DecodeInput::wants_logits);
  int64_t wanted = last;
  for (int64_t end = 0, nth = 0; const DecodeInput& feed : feeds) {
    end += std::ssize(feed.tokens);
    if (feed.wants_logits) rows[nth++] = int32_t(end - 1);
    for (int64_t row = end - feed.wants_logits - std::ssize(feed.labels);
         const int32_t label : feed.labels) {
      labels[wanted] = label;
      rows[wanted++] = int32_t(row++);
    }
  }
  MEGALITH_CHECK(std::ssize(draws) == last || (draws.empty() && top == 0));
  MEGALITH_CHECK(wanted - last <= max_labels() && (top == 0 || max_labels() > 0));
  top_ = std::min({top, LogProbs::kMostAlternatives, model_.spec().vocab});
  fill_host_inputs(draws);
  queue_logits(fill_host_inputs(feeds), wanted);
  queue_results(draws, top > 0 ? wanted : std::ssize(draws));
  queue_.wait();
  cache_.advance(feeds);
}

LogProbs Decoder::log_probs(int64_t nth) const {
  const std::span<const float> values = top_values_.host<float>().subspan(nth * (1 + top_));
  LogProbs result{values[0]};
  for (int64_t i = 0; i < top_; ++i)
    result.top.emplace_back(top_ids_.host<int32_t>()[nth * top_ + i], values[1 + i]);
  return result;
}

int32_t Decoder::token(int64_t nth) const { return staged(kDrawn, nth + 1).host<int32_t>()[nth]; }

ConstTensor Decoder::logits(int64_t nth) const {
  return logits_.slice(nth, 1).as(DType::kF32, model_.spec().vocab);
}

double Decoder::score(const DecodeInput& feed, std::span<const int32_t> labels,
                      std::span<const float> weights) {
  const int64_t count = fill_host_inputs({&feed, 1});
  std::ranges::copy(labels, staged(kLabels, count).host<int32_t>().begin());
  std::ranges::copy(weights, staged(kWeights, count).host<float>().begin());
  queue_losses(count);
  queue_.wait();
  cache_.advance({&feed, 1});
  const std::span<const float> losses = staged(kLosses, count).host<float>();
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

void Decoder::dry_run() {
  const int64_t rows = std::min(logits_.rows(), max_tokens());
  const LogitBias bias;
  top_ = max_labels() > 0 ? std::min(LogProbs::kMostAlternatives, model_.spec().vocab) : 0;
  queue_logits(max_tokens(), rows);
  queue_results(
      std::vector(cache_.slots(), SamplingInput{.sampling = {.repetition_penalty = 2},
                                                .bias = biases_.size() > 0 ? &bias : nullptr}),
      rows);
  queue_losses(max_tokens());
}

}  // namespace megalith
