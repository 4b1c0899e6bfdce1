// Passes through a model with a KV cache. One pass takes any mix of sequences, whether each brings
// a stretch of its prompt or one new token.
#pragma once

#include "model/kv_cache.h"

namespace megalith {

class Decoder {
 public:
  Decoder(const Model& model, const CacheOptions& options);

  KvCache& cache() { return cache_; }
  int64_t most_tokens() const { return staged_.columns(); }  // In a pass.

  // One pass. The feeds have different slots, and their pages are reserved.
  void run(std::span<const Feed> feeds);
  // Of what follows the nth feed that wanted them. Valid until the next pass.
  std::span<const float> logits(int64_t nth) const;

  // One pass, for the sum of the tokens' weighted losses.
  double score(const Feed& feed, std::span<const int32_t> labels, std::span<const float> weights);

  // Queues the largest pass of each kind, in a dry workspace.
  void rehearse();

 private:
  // The rows of `staged_`. All hold int32, but for the last two.
  enum Field {
    kTokens,
    kPositions,
    kSlots,
    kIndices,
    kLastRows,
    kLabels,
    kWeights,
    kLosses,
    kFields
  };

  Tensor staged(Field field, int64_t count) const;
  Tensor upload(Field field, int64_t count) const;
  int64_t stage(std::span<const Feed> feeds) const;
  ConstTensor queue_layers(int64_t count);
  void queue_logits(int64_t count, int64_t wanted);
  void queue_losses(int64_t count);

  const Model& model_;
  Queue& queue_;
  Arena& slot_;
  KvCache cache_;
  Tensor staged_, logits_;  // On the host.
};

}  // namespace megalith
