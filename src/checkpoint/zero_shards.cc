#include "checkpoint/zero_shards.h"

#include "base/log.h"

namespace megalith {
namespace {

using Shapes = std::vector<std::pair<std::string, Shape>>;
using Buffers = std::vector<Mosaic>;  // A data rank's, one for each group of the optimizer.

constexpr std::string_view kWholeGroups = "single_partition_of_fp32_groups";  // Stages 1 and 2.
constexpr std::string_view kEachParameter = "fp32_flat_groups";               // Stage 3.

constexpr size_t kMostGroups = 1 << 12;

Shapes shapes_in(const PyValue& dict, const std::string& origin, size_t most = kMostTensors) {
  Shapes shapes;
  for (const auto& [name, size] : dict.entries()) {
    if (shapes.size() == most) damaged_file(origin, "has more param_shapes than any model");
    const auto sizes = size->counts().value_or(std::vector<int64_t>());
    if (sizes.empty() || sizes.size() > 2 || std::ranges::max(sizes) > 1 << 26) {
      not_loaded("{} gives {} the shape {}, which a dense model has no place for", origin,
                 name->str(), size->str());
    }
    shapes.emplace_back(name->str(),
                        sizes.size() == 1 ? Shape(sizes[0]) : Shape(sizes[0], sizes[1]));
  }
  return shapes;
}

Mosaic flat(const TorchFile& file, const PyValue& value) {
  const auto tensor = file.tensor(value);
  if (!tensor || tensor->shape.size() != 1)
    damaged_file(file.origin(), "has a shard that is not flat");
  return {*tensor, file.origin() + ": a shard"};
}

[[noreturn]] void misfit(const fs::path& folder) {
  not_loaded("the ZeRO shards in {} do not add up to its param_shapes; use the files of one run",
             folder.string());
}

// Parameters follow one another in a group, which the ranks then cut wherever the cut falls.
void join_groups(const std::vector<Buffers>& ranks, const std::vector<Shapes>& groups,
                 const fs::path& folder, NamedMosaics& tensors) {
  for (size_t group = 0; group < groups.size(); ++group) {
    std::vector<Mosaic> parts;
    for (const Buffers& buffers : ranks) {
      if (buffers.size() != groups.size()) misfit(folder);
      parts.push_back(buffers[group]);
    }
    const Mosaic all = Mosaic::stacked(parts);
    int64_t at = 0;
    for (const auto& [name, shape] : groups[group]) {
      if (at + shape.size() > all.shape().size()) misfit(folder);
      tensors[name] = all.rows({at, at + shape.size()}).folded(shape);
      at += shape.size();
    }
    if (all.shape().size() - at >= 2 * std::ssize(ranks)) misfit(folder);  // More than padding.
  }
}

// Every rank holds an equal slice of each parameter in turn. The last slices end in padding.
void join_slices(const std::vector<Buffers>& ranks, const std::vector<Shapes>& groups,
                 const fs::path& folder, NamedMosaics& tensors) {
  std::vector<Mosaic> all;
  all.reserve(ranks.size());
  for (const Buffers& buffers : ranks) all.push_back(Mosaic::stacked(buffers));
  int64_t at = 0;
  for (const Shapes& shapes : groups) {
    for (const auto& [name, shape] : shapes) {
      const int64_t slice = ceil_div(shape.size(), std::ssize(ranks));
      std::vector<Mosaic> slices;
      for (const Mosaic& rank : all) {
        if (at + slice > rank.shape().size()) misfit(folder);
        slices.push_back(rank.rows({at, at + slice}));
      }
      tensors[name] = Mosaic::stacked(slices).rows({0, shape.size()}).folded(shape);
      at += slice;
    }
  }
  if (at != all[0].shape().size()) misfit(folder);
}

// The optimizer never saw these, so under stage 3 their slices are in each rank's model file.
void join_frozen(const fs::path& folder, int model_rank, const TorchFile& states,
                 ZeroWeights& weights) {
  const Shapes shapes = shapes_in(states.root()["frozen_param_shapes"], states.origin());
  if (shapes.empty()) return;
  std::vector<Buffers> ranks(weights.data_ranks);
  for (int rank = 0; rank < weights.data_ranks; ++rank) {
    const TorchFile file(model_states_file(folder, model_rank, rank));
    for (const auto& [name, shape] : shapes) {
      ranks[rank].push_back(flat(file, file.root()["frozen_param_fragments"][name]));
    }
  }
  join_slices(ranks, {shapes}, folder, weights.tensors);
}

}  // namespace

fs::path model_states_file(const fs::path& folder, int model_rank, int data_rank) {
  const fs::path plain = folder / fmt::format("mp_rank_{:02}_model_states.pt", model_rank);
  const fs::path sharded =
      folder / fmt::format("zero_pp_rank_{}_{}", data_rank, plain.filename().string());
  return data_rank > 0 || fs::exists(sharded) ? sharded : plain;
}

ZeroWeights read_zero_shards(const fs::path& folder, int model_rank, const TorchFile& states) {
  const auto shard = [&](int rank) {
    const auto name =
        fmt::format("zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", rank, model_rank);
    return folder / (fs::exists(folder / ("bf16_" + name)) ? "bf16_" + name : name);
  };
  const bool only_shards =
      states.origin() != folder / fmt::format("mp_rank_{:02}_model_states.pt", model_rank);
  if (!only_shards && !fs::exists(shard(0))) return {};

  std::vector<Buffers> ranks;
  std::string_view key;
  for (int64_t count = 1; std::ssize(ranks) < count;) {
    const fs::path path = shard(int(ranks.size()));
    if (!fs::exists(path)) {
      not_loaded(
          "{} is missing, and holds a part of the weights; copy it{}", path.string(),
          only_shards ? "" : ", or move the other optimizer files away to take the 16-bit weights");
    }
    const TorchFile file(path);
    const PyValue& state = file.root()["optimizer_state_dict"];
    if (ranks.empty()) {
      key = state[kEachParameter].is_none() ? kWholeGroups : kEachParameter;
      const PyValue& counts = state["partition_count"];
      count = (counts.items.empty() ? counts : counts.item(0)).count().value_or(0);
      if (count == 0 || state[key].is_none() ||
          states.root()["param_shapes"].kind != PyValue::Kind::kList) {
        warn("{} is in a layout from before DeepSpeed 0.6, and is passed over", path.string());
        return {};
      }
    }
    Buffers& buffers = ranks.emplace_back();
    for (const PyValue* buffer : state[key].items) buffers.push_back(flat(file, *buffer));
  }

  const std::vector<const PyValue*>& lists = states.root()["param_shapes"].items;
  if (lists.size() > kMostGroups) misfit(folder);
  std::vector<Shapes> groups;
  groups.reserve(lists.size());
  for (size_t room = kMostTensors; const PyValue* shapes : lists)
    room -= groups.emplace_back(shapes_in(*shapes, states.origin(), room)).size();
  ZeroWeights weights{int(ranks.size())};
  (key == kWholeGroups ? join_groups : join_slices)(ranks, groups, folder, weights.tensors);
  if (key == kEachParameter) join_frozen(folder, model_rank, states, weights);
  return weights;
}

}  // namespace megalith
