#include "model/fp8.h"

#include "model/linears.h"

namespace megalith {
namespace {

struct Size {
  std::string_view name;
  int64_t on_one_rank, whole;
};

// Both sides of each of a block's weights.
std::vector<Size> sizes_of(const ModelSpec& spec, const LayerSpec& layer, int ranks) {
  std::vector<Size> sizes{{"the hidden size", spec.hidden_size, spec.hidden_size}};
  for (const LinearShape& linear : linears_of(spec, layer)) {
    if (linear.shard_dim == ShardDim::kNone) continue;
    if (linear.shard_dim == ShardDim::kRows)
      sizes.push_back({"a latent rank", linear.in, linear.in});
    int64_t rows = 0;
    for (const NamedSection& each : linear.sections) rows += each.section.rows_on_one_of(ranks);
    sizes.push_back(linear.shard_dim == ShardDim::kRows
                        ? Size{linear.sharded_size, rows, linear.out()}
                        : Size{linear.sharded_size, linear.in / ranks, linear.in});
  }
  if (const std::optional<ExpertsSpec>& experts = layer.experts)
    sizes.push_back({"an expert's width", experts->hidden_size / ranks, experts->hidden_size});
  return sizes;
}

}  // namespace

std::string why_not_fp8(const Fp8Settings& fp8, const ModelSpec& spec, const Layout& layout,
                        int64_t sequence_length) {
  const char* needs = fp8.by_blocks() ? "--fp8-recipe blockwise needs" : "FP8 needs";
  for (int64_t layer = 0; layer < spec.layers(); ++layer) {
    if (!fp8.covers(layer, spec.layers())) continue;
    for (const auto& [name, size, whole] : sizes_of(spec, spec.blocks[layer], layout.tensor)) {
      if (size % fp8.multiple() == 0) continue;
      return fmt::format(
          "{} sizes that are multiples of {}, and {} is {}{}; {}", needs, fp8.multiple(), name,
          size, size < whole ? fmt::format(" on each of {} tensor ranks", layout.tensor) : "",
          whole % fp8.multiple() == 0 ? "lower --tensor-model-parallel-size"
          : size % kFp8Multiple == 0  ? "use --fp8-recipe tensorwise"
                                      : "change that size, or leave --fp8-format out");
    }
  }
  const int parts = layout.sequence_parallel || layout.overlap ? layout.tensor : 1;
  const int64_t multiple = layout.context * fp8.length_multiple(parts);
  if (sequence_length % multiple == 0) return {};
  return fmt::format(
      "{} a --seq-length that is a multiple of {}{}, and it is {}; use --seq-length {}", needs,
      multiple,
      parts * layout.context > 1 ? fmt::format(" when {} {}ranks divide it", parts * layout.context,
                                               layout.context > 1 ? "" : "tensor ")
                                 : "",
      sequence_length, std::max<int64_t>(1, sequence_length / multiple) * multiple);
}

std::string describe(const Fp8Settings& fp8) {
  constexpr const char* kRecipes[] = {"tensorwise", "delayed", "blockwise"};
  return fmt::format("FP8 ({}, {} scaling)", fp8.gradient_type == DType::kE5M2 ? "hybrid" : "e4m3",
                     kRecipes[int(fp8.recipe)]);
}

}  // namespace megalith
