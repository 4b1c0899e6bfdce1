// The implementations of Dataset, among which Corpus chooses.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "data/dataset.h"
#include "data/sources.h"
#include "formats/token_file.h"

namespace megalith {

// The sequences of one file that belong to one split: from `begin` up to `end`.
struct Slice {
  std::shared_ptr<const TokenFile> file;
  int64_t begin = 0, end = 0;
  int64_t tokens = 0;
  std::string path;  // As it was given.

  // A slice too short for one sample repeats until it fills one.
  int64_t samples_per_epoch(int64_t sequence_length) const {
    return std::max<int64_t>(1, (tokens - 1) / sequence_length);
  }
};

// A data set whose samples are windows of text: each token's label is the next token.
class WindowDataset : public Dataset {
 public:
  explicit WindowDataset(const DataContext& context)
      : length_(context.sequence_length),
        vocab_size_(context.vocab_size),
        rules_(context.documents) {}

  void read(int64_t index, const Sample& sample) const final;

 protected:
  // Copies as much of the rest of a sequence as fits into `ids`, and returns the unfilled part.
  std::span<int32_t> fill(std::span<int32_t> ids, const TokenFile& file, int64_t sequence,
                          int64_t offset) const;

  const int64_t length_, vocab_size_;

 private:
  const DocumentRules rules_;

  // Returns how many ids there were.
  virtual int64_t read_window(int64_t index, std::span<int32_t> window) const = 0;
};

// The slices concatenated in order. Every token but the first is a label exactly once.
std::unique_ptr<Dataset> make_in_order(std::vector<Slice> slices, const DataContext& context);

// Runs of consecutive ids, with a random jump at one token in sixteen: a model can learn it.
std::unique_ptr<Dataset> make_mock(Split split, int64_t size, const DataContext& context);

}  // namespace megalith
