#include "infer/decoder.h"

#include <numeric>

#include "checkpoint/upload.h"

namespace megalith {
namespace {

constexpr int64_t kChunk = 256;  // Prompt tokens in a pass.

}  // namespace

Decoder::Decoder(const Model& model, int64_t capacity) : model_(model) {
  Workspace& workspace = model.workspace();
  const ModelSpec& spec = model.spec();
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    cache_.layers.push_back(
        workspace.state.take(model.params().type(), {capacity, 2 * spec.heads.kv_width()}));
  }
  tokens_ = workspace.host.take(DType::kI32, std::min(kChunk, capacity));
  positions_ = workspace.host.take_like(tokens_);
  logits_ = workspace.host.take(DType::kF32, model.head().columns());
}

void Decoder::rehearse(const ModelSpec& spec, const ModelOptions& options, Workspace& dry) {
  const Model model(spec, options, dry);
  Decoder decoder(model, options.positions);
  decoder.queue_chunk(decoder.tokens_.size());
  const Upload room_to_load(model.params());
}

void Decoder::queue_chunk(int64_t count) {
  Queue& queue = model_.workspace().queue();
  Arena& slot = model_.workspace().activations;
  const Arena::Scope scope(slot);
  const Tensor tokens = slot.take(DType::kI32, count), positions = slot.take_like(tokens);
  const Tensor logits = slot.take(DType::kF32, {1, logits_.size()});
  queue.run(op::Copy{tokens_.slice(0, count), tokens});
  queue.run(op::Copy{positions_.slice(0, count), positions});

  const Batch batch{
      .sequence_length = count, .tokens = tokens, .positions = positions, .cache = &cache_};
  const ConstTensor last = model_.infer(batch, slot).slice(count - 1, 1);
  model_.call(model_.head_index(), {.sequence_length = 1, .tokens = tokens.slice(count - 1, 1)},
              slot,
              [&](const Unit&, const Pass& pass) { model_.head().logits(pass, last, logits); });
  queue.run(op::Copy{logits, logits_});
  cache_.length += count;
}

std::span<const float> Decoder::feed(std::span<const int32_t> tokens) {
  while (!tokens.empty()) {
    const int64_t count = std::min(std::ssize(tokens), tokens_.size());
    std::ranges::copy(tokens.first(count), tokens_.host<int32_t>().begin());
    std::iota(positions_.host<int32_t>().begin(), positions_.host<int32_t>().end(), cache_.length);
    queue_chunk(count);
    model_.workspace().queue().wait();
    tokens = tokens.subspan(count);
  }
  return logits_.host<float>().first(model_.spec().vocab);
}

}  // namespace megalith
