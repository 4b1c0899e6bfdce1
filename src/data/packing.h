// Examples into rows of one length, each example whole and seeing only itself.
#pragma once

#include "data/examples.h"

namespace megalith {

// For each row, the indices of what lies in it: best fit, longest first. None may exceed `length`.
std::vector<std::vector<int32_t>> pack(std::span<const int32_t> places, int64_t length);

// A row length, up to `most`, that holds all but a few giants and packs well. On a GPU it also
// fills cuDNN's tiles.
int64_t length_for(const ExampleFiles& files, int64_t most, bool packs, bool on_gpu = false);

// Whether the data's rows hold several documents or examples, each of which sees only itself.
bool packs_rows(const DataConfig& config);

struct Serving {
  // An epoch is filled up to a multiple of this with empty rows, so that it ends with a step.
  int64_t batch = 1;
  // Shuffles each epoch anew. Without it, every epoch is the same.
  std::optional<uint32_t> seed;
  int64_t most_rows = INT64_MAX;  // In an epoch.
  // A CPU is quickest if each token of padding sees only itself. cuDNN pays for every sequence, so
  // on a GPU the padding is one, and without packing it just continues the row's example.
  bool on_gpu = false;
};

class PackedExamples {
 public:
  // Text that is too long is divided. Any other example loses its end, or is dropped if that
  // leaves it nothing to count.
  PackedExamples(std::vector<Example> examples, int64_t length, bool packs);

  int64_t rows() const;
  const std::vector<Example>& examples() const;
  std::string describe() const;               // Its examples and tokens, and how full its rows are.
  void report(std::string_view split) const;  // That, and what became of the long ones.

  // Epoch upon epoch, without an end. It keeps alive what it needs of this.
  std::unique_ptr<Dataset> serve(const Serving& serving) const;

  struct State;

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace megalith
