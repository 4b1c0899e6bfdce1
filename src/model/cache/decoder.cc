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
  staged_ = model.workspace().host.take(DType::kI32, {kFields, tokens});
  seen_ =
      model.workspace().host.take(DType::kI32, {options.slots, ceil_div(model.spec().vocab, 32)});
  logits_ = options.arena_in(model.workspace())
                .take(DType::kF32, {options.slots, model.head().columns()});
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
void Decoder::queue_draws(std::span<const SamplingInput> draws) {
  const int64_t count = std::ssize(draws);
  if (count == 0) return;
  const Arena::Scope scope(slot_);
  const Tensor ids = slot_.take(DType::kI32, count), uniforms = upload(kUniforms, count);
  for (int64_t first = 0, rows = 0; first < count; first += rows) {
    const Sampling& sampling = draws[first].sampling;
    for (rows = 1; first + rows < count && draws[first + rows].sampling == sampling;) ++rows;
    const Arena::Scope of_rows(slot_);
    Tensor seen;
    if (sampling.repetition_penalty != 1) {
      seen = slot_.take_like(seen_.slice(first, rows));
      queue_.run(op::Copy{seen_.slice(first, rows), seen});
    }
    queue_.run(op::Sample{.sampling = sampling,
                          .logits = logits_.slice(first, rows),
                          .seen = seen,
                          .uniforms = uniforms.slice(first, rows),
                          .odds = slot_.take(DType::kF32, {rows, model_.spec().vocab}),
                          .ids = ids.slice(first, rows)});
  }
  queue_.run(op::Copy{ids, staged(kDrawn, count)});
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

void Decoder::run(std::span<const DecodeInput> feeds, std::span<const SamplingInput> draws) {
  const std::span<int32_t> last_rows = staged(kLastRows, cache_.slots()).host<int32_t>();
  int64_t wanted = 0;
  for (int64_t end = 0; const DecodeInput& feed : feeds) {
    end += std::ssize(feed.tokens);
    if (feed.wants_logits) last_rows[wanted++] = int32_t(end - 1);
  }
  MEGALITH_CHECK(draws.empty() || std::ssize(draws) == wanted);
  fill_host_inputs(draws);
  queue_logits(fill_host_inputs(feeds), wanted);
  queue_draws(draws);
  queue_.wait();
  cache_.advance(feeds);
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
  queue_logits(max_tokens(), cache_.slots());
  queue_draws(std::vector(cache_.slots(), SamplingInput{{.repetition_penalty = 2}}));
  queue_losses(max_tokens());
}

}  // namespace megalith
