// The settings of FP8 training, and the sizes that it needs.
#pragma once

#include <numeric>

#include "backend/ops/fp8.h"
#include "comm/layout.h"
#include "model/spec.h"

namespace megalith {

// Where the scales of inputs and gradients come from. A weight is always scaled by its present
// values.
enum class Fp8Recipe {
  kTensorwise,  // Each tensor's own amax.
  kDelayed,     // Each tensor's amax in earlier steps, which saves a pass over it.
  kBlockwise,   // The amax of each 128 values, and of each 128 x 128 of a weight.
};

struct Fp8Settings {
  DType gradient_type = DType::kE5M2;  // Inputs and weights are E4M3.
  Fp8Recipe recipe = Fp8Recipe::kDelayed;
  // Delayed scaling leaves room for values 2^margin times the largest amax in its history, or
  // times the most recent.
  int64_t margin = 0, history_length = 1024;
  bool most_recent = false;
  int64_t first_bf16_layers = 0, last_bf16_layers = 0;
  bool weight_gradients = true;  // Whether their matmuls are in FP8 too.
  bool param_gather = false;     // Trained weights are held in FP8, as frozen ones always are.

  bool covers(int64_t layer, int64_t layers) const {
    return layer >= first_bf16_layers && layer < layers - last_bf16_layers;
  }
  bool by_blocks() const { return recipe == Fp8Recipe::kBlockwise; }
  Scaling weight_scaling() const { return by_blocks() ? Scaling::kBlock : Scaling::kTensor; }
  int64_t multiple() const { return by_blocks() ? kScaleBlock : kFp8Multiple; }  // Of each size.
  // Of the sequence length, if `ranks` take a part of each sequence.
  int64_t length_multiple(int64_t ranks) const {
    return std::lcm(multiple(), kFp8Multiple * ranks);
  }
};

// Says which size cuBLASLt could not multiply in FP8, and what to change. Empty if all suit it.
// A CPU keeps to the same sizes, so that a recipe which was tried there also runs on a GPU.
std::string why_not_fp8(const Fp8Settings& fp8, const ModelSpec& spec, const Layout& layout,
                        int64_t sequence_length);

// "FP8 (hybrid, delayed scaling)", for the log.
std::string describe(const Fp8Settings& fp8);

}  // namespace megalith
