#include "checkpoint/deepspeed/zero_shards.h"

#include "base/log.h"

namespace megalith {
namespace {

using Shapes = std::vector<std::pair<std::string, Shape>>;
using Buffers = std::vector<LazyTensor>;  // A data rank's, one for each group of the optimizer.
using Gaps = std::map<std::pair<size_t, size_t>, int64_t>;  // By group, and index within the group.

constexpr std::string_view kWholeGroups = "single_partition_of_fp32_groups";  // Stages 1 and 2.
constexpr std::string_view kEachParameter = "fp32_flat_groups";               // Stage 3.

constexpr size_t kMaxGroups = 1 << 12;

Shapes shapes_in(const PyValue& dict, const std::string& origin, size_t most = kMostTensors) {
  Shapes shapes;
  for (const auto& [name, size] : dict.entries()) {
    if (shapes.size() == most) damaged_file(origin, "has more param_shapes than any model");
    const auto sizes = size->counts().value_or(std::vector<int64_t>());
    if (sizes.empty() || sizes.size() > 2 || std::ranges::max(sizes) > 1 << 26) {
      not_loaded(
          "{} gives {} the shape {}, and only vectors and matrices are read from ZeRO's shards; "
          "for a mixture of experts, run its zero_to_fp32.py first",
          origin, name->str(), size->str());
    }
    shapes.emplace_back(name->str(),
                        sizes.size() == 1 ? Shape(sizes[0]) : Shape(sizes[0], sizes[1]));
  }
  return shapes;
}

LazyTensor flat(const TorchFile& file, const PyValue& value) {
  const auto tensor = file.tensor(value);
  if (!tensor || tensor->shape.size() != 1)
    damaged_file(file.origin(), "has a shard that is not flat");
  return {*tensor, file.origin() + ": a shard"};
}

[[noreturn]] void misfit(const fs::path& folder) {
  not_loaded("the ZeRO shards in {} do not add up to its param_shapes; use the files of one run",
             folder.string());
}

// In ZeRO-1 and ZeRO-2, a group's parameters are concatenated and the ranks split the result
// without regard to their boundaries. With parameter_alignment, padding follows each parameter.
void join_groups(const std::vector<Buffers>& ranks, const std::vector<Shapes>& groups,
                 const Gaps& gaps, const fs::path& folder, NamedLazyTensors& tensors) {
  for (size_t group = 0; group < groups.size(); ++group) {
    std::vector<LazyTensor> parts;
    for (const Buffers& buffers : ranks) {
      if (buffers.size() != groups.size()) misfit(folder);
      parts.push_back(buffers[group]);
    }
    const LazyTensor all = LazyTensor::stacked(parts);
    int64_t at = 0;
    for (size_t i = 0; const auto& [name, shape] : groups[group]) {
      if (at + shape.size() > all.shape().size()) misfit(folder);
      tensors[name] = all.rows({at, at + shape.size()}).folded(shape);
      at += shape.size();
      if (const auto gap = gaps.find({group, i++}); gap != gaps.end()) at += gap->second;
    }
    if (all.shape().size() - at >= 2 * std::ssize(ranks)) misfit(folder);  // More than padding.
  }
}

// Every rank holds an equal slice of each parameter in turn. The last slices end in padding.
void join_slices(const std::vector<Buffers>& ranks, const std::vector<Shapes>& groups,
                 const fs::path& folder, NamedLazyTensors& tensors) {
  std::vector<LazyTensor> all;
  all.reserve(ranks.size());
  for (const Buffers& buffers : ranks) all.push_back(LazyTensor::stacked(buffers));
  int64_t at = 0;
  for (const Shapes& shapes : groups) {
    for (const auto& [name, shape] : shapes) {
      const int64_t slice = ceil_div(shape.size(), std::ssize(ranks));
      std::vector<LazyTensor> slices;
      for (const LazyTensor& rank : all) {
        if (at + slice > rank.shape().size()) misfit(folder);
        slices.push_back(rank.rows({at, at + slice}));
      }
      tensors[name] = LazyTensor::stacked(slices).rows({0, shape.size()}).folded(shape);
      at += slice;
    }
  }
  if (at != all[0].shape().size()) misfit(folder);
}

// The optimizer does not hold frozen parameters, so under ZeRO-3 their slices are in each rank's
// model file.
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

Gaps gaps_in(const PyValue& lists, const fs::path& folder) {
  Gaps gaps;
  for (size_t group = 0; group < lists.items.size(); ++group) {
    for (size_t i = 0; const PyValue* gap : lists.item(group).items) {
      if (gaps.size() == kMostTensors || gap->count().value_or(INT64_MAX) > 1 << 20) misfit(folder);
      gaps[{group, i++}] = gap->integer;
    }
  }
  return gaps;
}

// Adam's moments for a rank's buffers. They still have the padding that the saved weights lack.
std::map<Role, Buffers> flat_moments(const TorchFile& file, const PyValue& state,
                                     const Buffers& weights) {
  std::vector<RoleTensors> all;
  for (const auto& group : adam_groups(file, state))
    all.insert(all.end(), group.begin(), group.end());
  if (all.size() != weights.size()) not_loaded("{} lacks the state of some groups", file.origin());
  std::map<Role, Buffers> moments;
  for (size_t i = 0; i < all.size(); ++i) {
    for (const auto& [role, buffer] : all[i]) {
      const int64_t size = weights[i].shape().size();
      if (buffer.shape().rank() != 1 || buffer.shape().size() < size)
        not_loaded("{} has moments that are smaller than its weights", file.origin());
      moments[role].push_back(buffer.rows({0, size}));
    }
  }
  return moments;
}

struct ShardedState {
  int data_ranks = 0;
  bool by_parameter = false;  // Stage 3.
  RankMoments read;           // Its master weights serve as the weights.
};

ShardedState read_shards(const fs::path& folder, int model_rank, const TorchFile& states,
                         bool with_moments) {
  const auto shard = [&](int rank) {
    const auto name =
        fmt::format("zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", rank, model_rank);
    return folder / (fs::exists(folder / ("bf16_" + name)) ? "bf16_" + name : name);
  };
  const bool only_shards =
      states.origin() != folder / fmt::format("mp_rank_{:02}_model_states.pt", model_rank);
  if (!only_shards && !fs::exists(shard(0))) return {};

  ShardedState shards;
  std::map<Role, std::vector<Buffers>> buffers;
  Gaps gaps;
  std::string_view key;
  for (int64_t count = 1; shards.data_ranks < count; ++shards.data_ranks) {
    const fs::path path = shard(shards.data_ranks);
    if (!fs::exists(path)) {
      not_loaded(
          "{} is missing, and holds a part of the weights; copy it{}", path.string(),
          only_shards ? "" : ", or move the other optimizer files away to take the 16-bit weights");
    }
    const TorchFile file(path);
    const PyValue& state = file.root()["optimizer_state_dict"];
    if (shards.data_ranks == 0) {
      key = state[kEachParameter].is_none() ? kWholeGroups : kEachParameter;
      const PyValue& counts = state["partition_count"];
      count = (counts.items.empty() ? counts : counts.item(0)).count().value_or(0);
      if (count == 0 || state[key].is_none() ||
          states.root()["param_shapes"].kind != PyValue::Kind::kList) {
        warn_of("odd-checkpoint", "{} is in a layout from before DeepSpeed 0.6, and is passed over",
                path.string());
        return {};
      }
      gaps = gaps_in(state["param_alignment_paddings"], folder);
      if (with_moments) shards.read.counters = adam_counters(file, state);
    }
    Buffers& weights = buffers[Role::kMaster].emplace_back();
    for (const PyValue* buffer : state[key].items) weights.push_back(flat(file, *buffer));
    if (!with_moments) continue;
    for (auto& [role, moments] : flat_moments(file, state, weights))
      buffers[role].push_back(std::move(moments));
  }

  const std::vector<const PyValue*>& lists = states.root()["param_shapes"].items;
  if (lists.size() > kMaxGroups) misfit(folder);
  std::vector<Shapes> groups;
  groups.reserve(lists.size());
  for (size_t remaining = kMostTensors; const PyValue* shapes : lists)
    remaining -= groups.emplace_back(shapes_in(*shapes, states.origin(), remaining)).size();
  shards.by_parameter = key == kEachParameter;
  for (const auto& [role, ranks] : buffers) {
    NamedLazyTensors& tensors = shards.read.tensors[role];
    shards.by_parameter ? join_slices(ranks, groups, folder, tensors)
                        : join_groups(ranks, groups, gaps, folder, tensors);
  }
  return shards;
}

}  // namespace

fs::path model_states_file(const fs::path& folder, int model_rank, int data_rank) {
  const fs::path plain = folder / fmt::format("mp_rank_{:02}_model_states.pt", model_rank);
  const fs::path sharded =
      folder / fmt::format("zero_pp_rank_{}_{}", data_rank, plain.filename().string());
  return data_rank > 0 || fs::exists(sharded) ? sharded : plain;
}

ZeroWeights read_zero_shards(const fs::path& folder, int model_rank, const TorchFile& states) {
  ShardedState shards = read_shards(folder, model_rank, states, /*with_moments=*/false);
  ZeroWeights weights{shards.data_ranks, std::move(shards.read.tensors[Role::kMaster])};
  if (shards.by_parameter) join_frozen(folder, model_rank, states, weights);
  return weights;
}

RankMoments read_deepspeed_moments(const fs::path& folder, int model_rank,
                                   const TorchFile& states) {
  ShardedState shards = read_shards(folder, model_rank, states, /*with_moments=*/true);
  shards.read.tensors.erase(Role::kMaster);  // They are loaded as the weights.
  if (shards.data_ranks > 0) return std::move(shards.read);

  const PyValue& saved = states.root()["optimizer"];
  if (saved.is_none()) not_loaded("{} has no optimizer files that Megalith reads", folder.string());
  const std::vector<Parameter> parameters = parameters_in(states, {&states.root()["module"]});
  const std::vector<RoleTensors> paired = adam_by_parameter(states, saved, parameters);
  RankMoments moments{adam_counters(states, saved)};
  for (size_t i = 0; i < parameters.size(); ++i) {
    for (const auto& [role, tensor] : paired[i]) moments.tensors[role][parameters[i].name] = tensor;
  }
  return moments;
}

}  // namespace megalith
