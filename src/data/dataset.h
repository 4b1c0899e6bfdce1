// The interface through which training reads samples.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace megalith {

// Two answers to one prompt, which lie in a row one after the other, each with the prompt.
struct SamplePair {
  int64_t id = 0;  // Its number in the data set.
  int32_t chosen = 0, rejected = 0,
          end = 0;          // Where they begin in the row, and where the second ends.
  float reference[2] = {};  // Their log-probabilities under the reference model.
};

// One row of a batch, for a data set to fill. Each span has the sequence's length.
struct Sample {
  std::span<int32_t> tokens;
  std::span<int32_t> labels;     // The token to predict at each position.
  std::span<int32_t> positions;  // Position ids.
  std::span<int32_t> first_key;  // The earliest token of the row that each token attends to.
  std::span<float> weights;      // Each label's weight in the loss: 1, or 0 for padding.
  std::vector<SamplePair>* pairs = nullptr;  // Optional. Preference data appends to it.
};

// What padding attends to. A CPU does the least work for single tokens, and a GPU for few
// documents.
enum class Padding { kUnmasked, kOneDocument, kEachAlone };

inline void pad_row(const Sample& sample, int32_t first, Padding padding) {
  for (int32_t at = first; at < std::ssize(sample.tokens); ++at) {
    sample.tokens[at] = sample.labels[at] = sample.positions[at] = 0;
    sample.first_key[at] = padding == Padding::kUnmasked      ? 0
                           : padding == Padding::kOneDocument ? first
                                                              : at;
    sample.weights[at] = 0;
  }
}

// Samples in the order that they are served. read() depends on nothing but its index, so any
// rank, and a resumed run, can ask for any of them.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  // How many samples one pass over the data yields. Past that, the data repeats.
  virtual int64_t samples_per_epoch() const = 0;
  // Tokens and labels are checked against the vocabulary.
  virtual void read(int64_t index, const Sample& sample) const = 0;

  // For a blend in which each sample has one source.
  virtual std::vector<std::string> source_names() const { return {}; }
  virtual size_t source_of(int64_t) const { return 0; }
};

}  // namespace megalith
