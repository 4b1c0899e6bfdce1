// Which tokens form which sample, exactly as in Megatron and GPT-NeoX. It does no I/O.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

namespace megalith {

enum class Ordering { kMegatron, kMegatronDeepSpeed, kNeox };

// Split k takes the sequences from bounds[k] up to bounds[k + 1].
std::array<int64_t, 4> split_bounds(const std::array<double, 3>& weights, int64_t sequences,
                                    Ordering ordering = Ordering::kMegatron);

// The weights over their sum, with NumPy's rounding: a blend's ties depend on the last bit.
std::vector<double> normalised(std::span<const double> weights);

// Sequences are concatenated in a shuffled order, epoch after epoch. The stream is cut into windows
// of sequence_length + 1 tokens, each starting on the last token of the one before.
struct SampleOrder {
  struct Start {
    uint64_t slot : 33;    // In `sequences`.
    uint64_t offset : 31;  // Tokens into that sequence.
  };

  std::vector<int32_t> sequences;  // Megatron's document index.
  std::vector<Start> starts;       // Its sample index, in the order of its shuffle index.
};

struct SampleRequest {
  int64_t samples = 0;  // A minimum, since whole epochs are built.
  int64_t sequence_length = 0;
  uint32_t seed = 0;
  Ordering ordering = Ordering::kMegatron;
};

// All that a request's number of samples decides.
struct OrderShape {
  // Refuses an order that is too large to index.
  OrderShape(int64_t sequences, int64_t tokens, const SampleRequest& request);

  int64_t entries() const { return slots + samples; }
  int64_t bytes() const { return 4 * slots + 8 * samples; }

  int64_t slots, samples;              // The sizes of SampleOrder's two arrays.
  int64_t first_slots, first_samples;  // The rest of each is shuffled separately.
};

// `lengths` holds each sequence's token count, and their sum must be at least 1. Each shuffled
// entry is added to `done`.
SampleOrder megatron_order(std::span<const int32_t> lengths, const SampleRequest& request,
                           std::atomic<int64_t>* done = nullptr);

// The value at `index` of a pseudo-random permutation of the numbers below `size`.
int64_t permuted(int64_t index, int64_t size, uint64_t key);

}  // namespace megalith
