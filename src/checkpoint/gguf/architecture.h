// Describes a model in the terms of one of llama.cpp's architectures. Much of their maths is fixed
// in llama.cpp's code, so whatever the keys cannot express is refused.
#pragma once

#include <map>

#include "formats/gguf.h"
#include "model/config/model_config.h"

namespace megalith {

struct GgufArchitecture {
  enum Trait : unsigned {
    kPairsNeighbours = 1,  // RoPE turns channels 2i and 2i + 1, where we turn i and i + half.
    kFusesQkv = 2,
    kFusesUp = 4,
    kHasBiases = 8,         // Beyond those of the queries, keys and values.
    kHasRopeDivisors = 16,  // In a tensor.
    kHasWindows = 32,
    kNeedsHead = 64,            // Even if it is tied.
    kHasSquareAttention = 128,  // The heads together are as wide as the model.
  };

  std::string_view family, name;
  ActivationKind activation;
  unsigned traits;

  bool has(Trait trait) const { return (traits & trait) != 0; }
};

// What llama.cpp needs beside the keys and the weights.
struct GgufModel {
  const GgufArchitecture& architecture;
  int64_t context = 0;
  double query_factor = 1;  // To be multiplied into the weights, since no key can say it.
  std::map<std::string, std::vector<float>> rope_tensors;
};

GgufModel describe_for_gguf(const ModelConfig& config, GgufHeader& header);

}  // namespace megalith
