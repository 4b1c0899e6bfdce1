// How Megatron and its descendants name our parameters, and order the rows of fused ones.
#pragma once

#include "checkpoint/hf/names.h"

namespace megalith {

// A parameter's name, split into its layer number and the rest, such as "mlp.up.weight".
struct LayerName {
  std::optional<int64_t> layer;
  std::string rest;
  std::optional<int64_t> expert;  // If the tensor is one expert's part of the parameter.

  std::string str() const;  // As the parameter table has it, and then any expert's number.
};

// Returns nullopt for a tensor that no GPT of ours has. Old GPT-NeoX's separate gate is "mlp.gate".
std::optional<LayerName> from_megatron_name(std::string_view theirs);
// As Megatron Core names it when built on Transformer Engine, which is its default, and with
// --moe-grouped-gemm. Some names depend on the kind of layer, for which `spec` is needed.
std::string to_megatron_name(const std::string& ours, const ModelSpec* spec = nullptr);
// Megatron keeps each expert apart. This describes one expert's part of a parameter.
ParamSpec part_of_expert(const ParamSpec& param, int64_t expert);
// Whether the tensor is a buffer and not a parameter.
bool is_megatron_buffer(std::string_view theirs);

// The order of a fused matrix's rows in one tensor rank's shard.
enum class RowOrder {
  kParts,          // All of q, then of k, then of v; or the gate, then the other branch.
  kPartsReversed,  // GPT-NeoX's gated MLP.
  kByGroup,        // For each key head: its query heads, the key head and its value head.
  kByChannel,      // Checkpoint version 1: for each channel, its q, k and v.
};

// Returns the ranges of our rows that make up the ranks' shards, concatenated in rank order.
std::vector<NamedTensor::Run> runs_in_order(RowOrder order, const ParamSpec& param,
                                            const Heads& heads, int ranks);

}  // namespace megalith
