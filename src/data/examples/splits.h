// Reads the examples that the data flags name, and divides them into splits.
#pragma once

#include <functional>

#include "data/examples/cache.h"

namespace megalith {

// An example of a file, or a piece of one. In a list of pairs it is a chosen example together with
// the rejected one after it.
struct ExampleRef {
  uint32_t file = 0, index = 0;
  int32_t first = 0, input_length = 0, counted = 0;
};

struct ExampleList {
  std::vector<std::shared_ptr<const ExampleFile>> files;
  std::vector<ExampleRef> refs;
  bool has_pairs = false;

  bool is_divisible(const ExampleRef& ref) const {
    return files[ref.file]->entries()[ref.index].flags & ExampleEntry::kDivisible;
  }
  Example read(const ExampleRef& ref) const;  // Of a pair, the chosen one.
  std::vector<Example> read_all(const ExampleRef& ref) const;
  std::string place(const ExampleRef& ref) const { return files[ref.file]->place(ref.index); }
};

struct ExampleSplits {
  std::array<ExampleList, 3> lists;
  ExampleNotes
      notes;  // Covers all paths, but the digest and the tokens cover only the training paths.
};

struct ExampleContext {
  const ExampleEncoder& encoder;
  ExampleCache& cache;
  int64_t vocab_size = 0;
  int threads = 1;
};

// Also logs which fields were read and which rows were unusual.
ExampleSplits read_examples(const DataConfig& config, const ExampleContext& context);

// Runs `work`, which holds the examples in memory, and names the data in the error if memory runs
// out.
void within_memory(const DataConfig& config, const std::function<void()>& work);

// Assigns each row to a split. With kSpread, the held-out rows come one from each equal interval.
std::vector<uint8_t> assign_splits(int64_t rows, const std::array<double, 3>& weights,
                                   Holdout holdout);

}  // namespace megalith
