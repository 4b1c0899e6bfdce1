#include "model/fp8.h"

namespace megalith {

std::string why_not_fp8(const Fp8Settings& fp8, const ModelSpec& spec, const Layout& layout,
                        int64_t sequence_length) {
  const char* needs = fp8.by_blocks() ? "--fp8-recipe blockwise needs" : "FP8 needs";
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    if (!fp8.covers(layer, spec.layers())) continue;
    const LayerSpec& block = spec.blocks[layer];
    for (const auto& [name, size, ranks] :
         {std::tuple("the hidden size", spec.hidden_size, 1),
          {"the MLP's width", block.mlp.hidden_size, layout.tensor},
          {"the width of the query heads", block.attention.heads.query_width(), layout.tensor},
          {"the width of the query, key and value heads", block.attention.heads.qkv_width(),
           layout.tensor}}) {
      if (size / ranks % fp8.multiple() == 0) continue;
      const bool fits_whole = size % fp8.multiple() == 0;
      return fmt::format(
          "{} sizes that are multiples of {}, and {} is {}{}; {}", needs, fp8.multiple(), name,
          size / ranks, ranks > 1 ? fmt::format(" on each of {} tensor ranks", ranks) : "",
          fits_whole                         ? "lower --tensor-model-parallel-size"
          : size / ranks % kFp8Multiple == 0 ? "use --fp8-recipe tensorwise"
                                             : "change that size, or leave --fp8-format out");
    }
  }
  const int parts = layout.sequence_parallel || layout.overlap ? layout.tensor : 1;
  const int64_t multiple = fp8.length_multiple(parts);
  if (sequence_length % multiple == 0) return {};
  return fmt::format(
      "{} a --seq-length that is a multiple of {}{}, and it is {}; use --seq-length {}", needs,
      multiple, parts > 1 ? fmt::format(" when {} tensor ranks divide it", parts) : "",
      sequence_length, std::max<int64_t>(1, sequence_length / multiple) * multiple);
}

std::string describe(const Fp8Settings& fp8) {
  constexpr const char* kRecipes[] = {"tensorwise", "delayed", "blockwise"};
  return fmt::format("FP8 ({}, {} scaling)", fp8.gradient_type == DType::kE5M2 ? "hybrid" : "e4m3",
                     kRecipes[int(fp8.recipe)]);
}

}  // namespace megalith
