// The shapes of a model's linear layers, and how tensor ranks divide them. The layers themselves,
// the names in files, FP8's checks and the count of FLOPs all read them here.
#pragma once

#include "model/spec.h"
#include "params/table.h"

namespace megalith {

// Some output rows of a linear layer, which tensor ranks divide apart from its other rows.
// Consecutive sections of one name are one module in transformers, and can have their own adapter.
struct NamedSection {
  std::string name;
  Section section;
};

// Names are those within a block: "attention.qkv", and its section "attention.query".
struct LinearShape {
  std::string name;
  int64_t in;
  std::vector<NamedSection> sections;
  bool bias;
  ShardDim shard_dim;
  std::string_view sharded_size;  // What messages call the size that is sharded.

  int64_t out() const;
};

// A pair of linear layers: a column-parallel one, and the row-parallel one that follows it.
struct LinearPair {
  LinearShape in, out;
};
LinearPair attention_linears(int64_t hidden_size, const AttentionSpec& attention);
struct LatentLinears {
  std::optional<LinearShape> query_down;
  LinearShape query, kv_down, kv_up, out;
};
LatentLinears latent_linears(int64_t hidden_size, const AttentionSpec& attention);
LinearPair delta_net_linears(int64_t hidden_size, const DeltaNetSpec& net);
LinearPair mlp_linears(int64_t hidden_size, const MlpSpec& mlp);
LinearPair expert_linears(int64_t hidden_size, const LayerSpec& layer);  // Those of one expert.
LinearPair per_layer_linears(const ModelSpec& spec);
// The routed experts are not among these.
std::vector<LinearShape> linears_of(const ModelSpec& spec, const LayerSpec& layer);
// The one that is in no block: it projects the embedding to every layer's own input.
LinearShape per_layer_projection(const ModelSpec& spec);

std::string block_prefix(int64_t layer);  // "blocks.3."

// If there are fewer key and value heads than tensor ranks, several ranks hold a copy of each.
inline Heads heads_on_one_rank(Heads heads, int64_t ranks) {
  return {heads.query / ranks, ceil_div(heads.kv, ranks), heads.size};
}

// Says which size that many tensor ranks cannot divide. Empty if they can divide the model.
std::string why_not_split(const ModelSpec& spec, int64_t ranks);
// The same for the heads alone, which the tensor and context ranks divide together.
std::string why_not_split_heads(const ModelSpec& spec, int64_t ranks);

// The columns of Batch::shared on one tensor rank. Each layer's own input comes first, and then the
// keys and values of each layer that is another's `kv_source`.
struct SharedColumns {
  SharedColumns(const ModelSpec& spec, int64_t ranks);

  std::map<int64_t, int64_t> keys_and_values;  // Their first column, by layer.
  int64_t width = 0;
};

}  // namespace megalith
