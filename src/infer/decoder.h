// One sequence, fed through the model a few tokens at a time with a KV cache.
#pragma once

#include <span>

#include "model/model.h"

namespace megalith {

class Decoder {
 public:
  // Takes room for `capacity` tokens.
  Decoder(const Model& model, int64_t capacity);

  // Appends `tokens`, and returns the logits of what follows them. Valid until the next call.
  std::span<const float> feed(std::span<const int32_t> tokens);

  // Does in a dry workspace what decoding will do, the loading of the model included.
  static void rehearse(const ModelSpec& spec, const ModelOptions& options, Workspace& dry);

 private:
  void queue_chunk(int64_t count);

  const Model& model_;
  KvCache cache_;
  Tensor tokens_, positions_, logits_;  // On the host.
};

}  // namespace megalith
