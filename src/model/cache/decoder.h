// Runs forward passes with a KV cache. One pass takes any mix of sequences, each of which brings
// either a chunk of its prompt (prefill) or one new token (decode).
#pragma once

#include "model/cache/kv_cache.h"

namespace megalith {

using LogitBias = std::map<int32_t, float>;  // By id.

// What sampling needs for one sequence, besides its logits.
struct SamplingInput {
  Sampling sampling;
  std::span<const int32_t> history;  // All tokens so far, for the repetition penalty.
  float uniform = 0;
  const LogitBias* bias = nullptr;
};

// The model's own log-probabilities at one position, before any temperature, penalty or bias.
struct LogProbs {
  static constexpr int64_t kMostAlternatives = 20;

  float value = 0;                             // Of the token that is there.
  std::vector<std::pair<int32_t, float>> top;  // The likeliest tokens, in falling order.
};

// Owns a KV cache, and runs a model's prefill, decoding and scoring passes through it.
class Decoder {
 public:
  // Under ZeRO, `acquire` fetches a unit's weights. Every pass calls it for each unit in turn.
  Decoder(const Model& model, const CacheOptions& options,
          std::function<void(int unit)> acquire = {});

  KvCache& cache() { return cache_; }
  int64_t max_tokens() const { return staged_.columns(); }  // The limit for one pass.
  int64_t max_labels() const { return logits_.rows() - cache_.slots(); }

  // Runs one pass. The feeds must have different slots, with their pages reserved. `draws` is
  // either empty or has one entry for each feed that wants logits, in the same order. If `top` is
  // not 0, it finds log-probabilities with that many alternatives.
  void run(std::span<const DecodeInput> feeds, std::span<const SamplingInput> draws = {},
           int64_t top = 0);
  // The results for the nth feed that wanted logits, valid until the next pass. Only the token is
  // copied to the host, and it may be op::Sample::kNotFinite.
  int32_t token(int64_t nth) const;
  ConstTensor logits(int64_t nth) const;  // [vocab] fp32
  // The drawn tokens come first, and then all the feeds' labels.
  LogProbs log_probs(int64_t nth) const;

  // Runs one pass and returns the sum of the tokens' weighted losses.
  double score(const DecodeInput& feed, std::span<const int32_t> labels,
               std::span<const float> weights);

  // Queues the largest pass of each kind, in a dry workspace.
  void dry_run();

 private:
  // The rows of `staged_`. The last three hold fp32, and the others int32.
  enum Field {
    kTokens,
    kPositions,
    kSlots,
    kIndices,
    kLastRows,
    kDrawn,
    kLabels,
    kWeights,
    kUniforms,
    kLosses,
    kFields
  };

  Tensor staged(Field field, int64_t count) const;
  Tensor upload(Field field, int64_t count) const;
  int64_t fill_host_inputs(std::span<const DecodeInput> feeds) const;
  void fill_host_inputs(std::span<const SamplingInput> draws) const;
  ConstTensor queue_layers(int64_t count);
  void queue_logits(int64_t count, int64_t wanted);
  void queue_draws(std::span<const SamplingInput> draws, Tensor ids);
  void queue_results(std::span<const SamplingInput> draws, int64_t rows);
  void queue_losses(int64_t count);

  const Model& model_;
  Queue& queue_;
  Arena& slot_;
  std::function<void(int)> acquire_;
  KvCache cache_;
  Tensor staged_, seen_;  // Host buffers. `seen_` has op::Sample's token bitmap for each slot.
  Tensor biases_, top_values_, top_ids_;  // More host buffers, if the options ask for them.
  Tensor logits_;                         // [slots + most labels, vocab]
  int64_t top_ = 0;                       // Of the last pass.
};

}  // namespace megalith
