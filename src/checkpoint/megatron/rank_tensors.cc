#include "checkpoint/megatron/rank_tensors.h"

#include <set>

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/hf/matcher.h"

namespace megalith {
namespace {

// Replicas of a parameter can drift apart by rounding. Beyond this they are different tensors.
constexpr double kMaxDrift = 0.05;

std::string gate_beside(std::string up) {
  return contains(up, "mlp.up.") ? up.replace(up.find("mlp.up."), 6, "mlp.gate") : "";
}

}  // namespace

NamedLazyTensors megatron_weights_among(StoredTensors tensors, const std::string& origin) {
  std::erase_if(tensors, [](const auto& entry) { return is_megatron_buffer(entry.first); });
  return weights_among(tensors, origin);
}

void RankTensors::add(int rank, const NamedLazyTensors& tensors, int64_t first_layer,
                      int64_t first_expert) {
  std::set<std::string> added;
  for (const auto& [theirs, tensor] : tensors) {
    auto name = from_megatron_name(theirs);
    if (name && name->layer) {
      *name->layer += first_layer;
      layers_ = std::max(layers_, *name->layer + 1);
    }
    if (name && name->expert) *name->expert += first_expert;
    if (!name || !added.insert(name->str()).second) {
      not_loaded(
          "{} holds {}, which no model that Megalith reads in this format has a place for; convert "
          "it to Hugging Face's",
          origin_, theirs);
    }
    pieces_[name->str()][rank] = tensor;
  }
}

std::vector<LazyTensor> RankTensors::pieces(const std::string& ours) const {
  const auto found = pieces_.find(ours);
  std::vector<LazyTensor> all;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (found == pieces_.end() || !found->second.contains(rank)) {
      not_loaded("{} has no tensor for {}{}; a file is missing, or is from another run", origin_,
                 to_megatron_name(ours), ranks_ > 1 ? fmt::format(" on tensor rank {}", rank) : "");
    }
    all.push_back(found->second.at(rank));
    if (all.back().shape() == all[0].shape()) continue;
    not_loaded("{}: {} is {} on tensor rank 0 and {} on rank {}; use the files of one run", origin_,
               ours, all[0].shape().str(), all.back().shape().str(), rank);
  }
  return all;
}

LazyTensor RankTensors::one_of_copies(const std::vector<LazyTensor>& copies,
                                      const std::string& name) const {
  if (holds_moments()) return copies[0];  // The weights' replicas were compared already.
  double drift = 0;
  for (size_t i = 1; i < copies.size(); ++i)
    drift = std::max(drift, distance(copies[0], copies[i]));
  if (drift > kMaxDrift) {
    not_loaded("{}: the copies of {} differ; use the files of one run, with its own settings",
               origin_, name);
  }
  const auto same_type = [&](const LazyTensor& copy) { return copy.type() == copies[0].type(); };
  if (drift > 0 && std::ranges::all_of(copies, same_type)) {
    warn_of("odd-checkpoint", "the copies of {} have drifted {:.2g}% apart; the first is taken",
            name, 100 * drift);
  }
  return copies[0];
}

// The shape of the shards shows along which dimension the parameter was sharded.
LazyTensor RankTensors::join(const Architecture& architecture, const ParamSpec& param) const {
  const std::string& name = param.name;
  std::vector<LazyTensor> parts = pieces(name);
  if (has(gate_beside(name)) && piece_shape(gate_beside(name)) == parts[0].shape()) {
    const std::vector<LazyTensor> gates = pieces(gate_beside(name));
    for (int rank = 0; rank < ranks_; ++rank)
      parts[rank] = LazyTensor::stacked(std::array{parts[rank], gates[rank]});
  }
  const Shape piece = parts[0].shape(), shape = param.shape;
  LazyTensor whole(shape);
  if (param.shard_dim == ShardDim::kRows && shape.rows() % ranks_ == 0 &&
      piece == shape.with_rows(shape.rows() / ranks_)) {
    const RowOrder order = contains(name, ".qkv.") ? architecture.qkv : architecture.mlp;
    whole.scatter(LazyTensor::stacked(parts),
                  runs_in_order(order, param, architecture.spec.heads(), ranks_));
  } else if (param.shard_dim != ShardDim::kNone && shape.rank() == 2 && param.sections.empty() &&
             shape.columns() % ranks_ == 0 &&
             piece == Shape(shape.rows(), shape.columns() / ranks_)) {
    for (int rank = 0; rank < ranks_; ++rank) whole.place(parts[rank], 0, rank * piece.columns());
  } else if (contains(name, "_down.") && piece.columns() == shape.columns() &&
             piece.rows() * ranks_ == shape.rows()) {
    whole = LazyTensor::stacked(parts);  // Without Transformer Engine, these are sharded too.
  } else if (param.shard_dim != ShardDim::kNone || piece != shape) {
    not_loaded(
        "{}: {} is {} on each of {} tensor ranks, and its settings make the whole {}; use the "
        "settings that came with the weights",
        origin_, to_megatron_name(name), piece.str(), ranks_, shape.str());
  } else if (architecture.summed_biases && !holds_moments() &&
             (name.ends_with(".out.bias") || name.ends_with(".down.bias"))) {
    whole = parts[0];
    for (int rank = 1; rank < ranks_; ++rank) whole.add(parts[rank]);
  } else {
    whole = one_of_copies(parts, name);
  }
  if (architecture.zero_centered_gamma && !holds_moments() && contains(name, "norm") &&
      name.ends_with(".weight")) {
    whole.add(LazyTensor::ones(shape));
  }
  return whole;
}

Weights RankTensors::join_all(const Architecture& architecture, const ParamTable& table) const {
  Weights weights;
  std::set<std::string> used;
  for (const Param param : table.all()) {
    const ParamSpec& ours = table[param];
    std::vector<LazyTensor> parts;
    for (int64_t expert = 0; expert < ours.experts; ++expert) {
      const ParamSpec part = part_of_expert(ours, expert);
      parts.push_back(join(architecture, part));
      used.insert(part.name);
    }
    const bool is_absent = ours.is_buffer && role_ != Role::kWeight;
    weights.push_back(is_absent       ? LazyTensor()
                      : parts.empty() ? join(architecture, ours)
                                      : LazyTensor::stacked(parts));
    used.insert(ours.name);
    if (architecture.spec.blocks[0].mlp.gated()) used.insert(gate_beside(ours.name));
  }
  // The last stage of a pipeline has a copy of a tied embedding.
  if (architecture.spec.tied_head && has("head.weight")) {
    one_of_copies(
        {weights[table.find("tokens.weight").index], LazyTensor::stacked(pieces("head.weight"))},
        "the tied embedding");
    used.insert("head.weight");
  }
  for (const auto& entry : pieces_) {
    if (used.contains(entry.first)) continue;
    not_loaded(
        "{} holds {}, which its settings give no place ({}); use the settings that came with the "
        "weights",
        origin_, entry.first, describe(architecture.spec));
  }
  return weights;
}

void RankTensors::complete(Source& source, Architecture architecture) && {
  ModelSpec& spec = architecture.spec;
  spec.vocab = LazyTensor::stacked(pieces("tokens.weight")).shape().rows();
  spec.padding_token.reset();
  validate(spec, origin_);
  if (architecture.qkv == RowOrder::kByChannel && spec.heads().group() > 1) {
    not_loaded("{} has version 1 and grouped queries, which came later; use a sound copy", origin_);
  }
  source.config = make_model_config(spec, architecture.dropout, std::nullopt);
  source.weights = [tensors = std::move(*this), architecture](const ParamTable& table) {
    return tensors.join_all(architecture, table);
  };
}

void RankAdam::add(Role role, int rank, const NamedLazyTensors& tensors, int64_t first_layer) {
  roles_.try_emplace(role, "the optimizer's state in " + origin_, ranks_, role)
      .first->second.add(rank, tensors, first_layer);
}

int64_t RankAdam::layers() const {
  return roles_.contains(Role::kExpAvg) ? roles_.at(Role::kExpAvg).layers() : 0;
}

AdamState RankAdam::join(const Architecture& architecture, const ParamTable& table,
                         const AdamCounters& counters) const {
  if (!roles_.contains(Role::kExpAvg) || !roles_.contains(Role::kExpAvgSq))
    not_loaded("{} holds no optimizer state", origin_);
  const auto joined = [&](Role role) {
    return roles_.contains(role) ? roles_.at(role).join_all(architecture, table) : Weights();
  };
  return {joined(Role::kExpAvg), joined(Role::kExpAvgSq), joined(Role::kMaster), counters.steps,
          counters.loss_scale};
}

}  // namespace megalith
