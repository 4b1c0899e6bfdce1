// Our parameters under llama.cpp's names, and in its order of rows and columns.
#pragma once

#include "checkpoint/gguf/architecture.h"
#include "checkpoint/reshard/lazy_tensor.h"

namespace megalith {

struct ExportedTensor {
  std::string name;
  LazyTensor values;
  // Changes the values as they are read, `rows_at_once` rows at a time. Optional.
  std::function<void(std::span<float>)> edit;
  int64_t rows_at_once = 1;
  int64_t matrices = 0;  // If not 0, the rows are those of this many experts or heads.
};

std::vector<ExportedTensor> gguf_tensors(const GgufModel& model, const ModelSpec& spec,
                                         const ParamTable& table, const Weights& weights);

}  // namespace megalith
