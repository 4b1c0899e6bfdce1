#include "model/linears.h"

namespace megalith {
namespace {

LinearShape to_stream(const std::string& name, int64_t in, int64_t hidden_size, bool bias,
                      std::string_view size) {
  return {name, in, {{name, {hidden_size}}}, bias, ShardDim::kColumns, size};
}

}  // namespace

int64_t LinearShape::out() const {
  int64_t rows = 0;
  for (const NamedSection& each : sections) rows += each.section.rows;
  return rows;
}

LinearPair attention_linears(int64_t hidden_size, const AttentionSpec& attention) {
  const Heads& heads = attention.heads;
  const Section kv{.rows = heads.kv_width(), .most_shards = heads.kv};
  std::vector<NamedSection> sections{
      {"attention.query", {(attention.gated ? 2 : 1) * heads.query_width()}}};
  if (!attention.kv_source) sections.push_back({"attention.key", kv});
  if (!attention.kv_source && !attention.values_from_keys)
    sections.push_back({"attention.value", kv});
  return {{"attention.qkv", hidden_size, sections, attention.qkv_bias, ShardDim::kRows,
           "the width of the query, key and value heads"},
          to_stream("attention.out", heads.query_width(), hidden_size, attention.out_bias,
                    "the width of the query heads")};
}

LatentLinears latent_linears(int64_t hidden_size, const AttentionSpec& attention) {
  const LatentSpec& latent = attention.latent.value();
  const LatentHead& head = latent.head;
  const int64_t heads = attention.heads.query;
  const auto down = [&](const std::string& name, int64_t out) {
    return LinearShape{name, hidden_size, {{name, {out}}}, attention.qkv_bias, ShardDim::kNone};
  };
  const auto to_heads = [&](const std::string& name, int64_t in, int64_t size) {
    return LinearShape{name,
                       in,
                       {{name, {heads * size}}},
                       false,
                       ShardDim::kRows,
                       "the width of the attention heads"};
  };
  const bool has_rank = latent.query_rank > 0;
  return {has_rank ? std::optional(down("attention.query_down", latent.query_rank)) : std::nullopt,
          has_rank ? to_heads("attention.query_up", latent.query_rank, head.size())
                   : to_heads("attention.query", hidden_size, head.size()),
          down("attention.kv_down", latent.kv_rank + head.rotary),
          to_heads("attention.kv_up", latent.kv_rank, head.plain + head.value),
          to_stream("attention.out", heads * head.value, hidden_size, attention.out_bias,
                    "the width of the value heads")};
}

LinearPair delta_net_linears(int64_t hidden_size, const DeltaNetSpec& net) {
  const std::vector<NamedSection> sections{
      {"delta_net.qkv", {net.key_width()}},   {"delta_net.qkv", {net.key_width()}},
      {"delta_net.qkv", {net.value_width()}}, {"delta_net.gate", {net.value_width()}},
      {"delta_net.beta", {net.value_heads}},  {"delta_net.decay", {net.value_heads}}};
  return {{"delta_net.in", hidden_size, sections, false, ShardDim::kRows,
           "the width of Gated DeltaNet's projections"},
          to_stream("delta_net.out", net.value_width(), hidden_size, false,
                    "the width of the linear value heads")};
}

LinearPair mlp_linears(int64_t hidden_size, const MlpSpec& mlp) {
  std::vector<NamedSection> sections{{"mlp.up", {mlp.hidden_size}}};
  if (mlp.gated()) sections = {{"mlp.gate", {mlp.hidden_size}}, {"mlp.value", {mlp.hidden_size}}};
  return {{"mlp.up", hidden_size, sections, mlp.bias, ShardDim::kRows,
           mlp.gated() ? "the width of the MLP's two branches" : "the MLP's width"},
          to_stream("mlp.down", mlp.hidden_size, hidden_size, mlp.bias, "the MLP's width")};
}

LinearPair expert_linears(int64_t hidden_size, const LayerSpec& layer) {
  const ExpertsSpec& experts = layer.experts.value();
  LinearPair pair =
      mlp_linears(hidden_size, {experts.hidden_size, layer.mlp.activation, experts.bias});
  pair.in.name = "experts.up";
  pair.out.name = "experts.down";
  return pair;
}

LinearPair per_layer_linears(const ModelSpec& spec) {
  constexpr std::string_view kSize = "the size of a layer's own input";
  return {{"per_layer.gate",
           spec.hidden_size,
           {{"per_layer.gate", {spec.per_layer_size}}},
           false,
           ShardDim::kRows,
           kSize},
          to_stream("per_layer.out", spec.per_layer_size, spec.hidden_size, false, kSize)};
}

std::vector<LinearShape> linears_of(const ModelSpec& spec, const LayerSpec& layer) {
  std::vector<LinearShape> linears;
  const auto add = [&](const LinearPair& pair) {
    linears.insert(linears.end(), {pair.in, pair.out});
  };
  if (layer.attention.latent) {
    const LatentLinears all = latent_linears(spec.hidden_size, layer.attention);
    linears = {all.query, all.kv_down, all.kv_up, all.out};
    if (all.query_down) linears.push_back(*all.query_down);
  } else {
    add(layer.delta_net ? delta_net_linears(spec.hidden_size, *layer.delta_net)
                        : attention_linears(spec.hidden_size, layer.attention));
  }
  if (layer.has_mlp()) add(mlp_linears(spec.hidden_size, layer.mlp));
  if (spec.per_layer_size > 0) add(per_layer_linears(spec));
  return linears;
}

LinearShape per_layer_projection(const ModelSpec& spec) {
  const std::string name = "per_layer.projection";
  return {name, spec.hidden_size,
          std::vector(spec.layers(), NamedSection{name, {spec.per_layer_size}}), false,
          ShardDim::kRows};
}

std::string block_prefix(int64_t layer) { return fmt::format("blocks.{}.", layer); }

std::string why_not_split_heads(const ModelSpec& spec, int64_t ranks) {
  for (const LayerSpec& layer : spec.blocks) {
    const Heads& heads = layer.attention.heads;
    if (const std::optional<DeltaNetSpec>& net = layer.delta_net) {
      if (net->key_heads % ranks != 0)
        return fmt::format("must divide the linear key heads ({})", net->key_heads);
    } else if (heads.query % ranks != 0) {
      return fmt::format("must divide the attention heads ({})", heads.query);
    } else if (heads.kv % ranks != 0 && ranks % heads.kv != 0) {
      return fmt::format("must divide the key and value heads ({}), or be a multiple of them",
                         heads.kv);
    }
  }
  return {};
}

std::string why_not_split(const ModelSpec& spec, int64_t ranks) {
  if (ranks > spec.vocab) return fmt::format("must not exceed the vocabulary ({})", spec.vocab);
  if (std::string why = why_not_split_heads(spec, ranks); !why.empty()) return why;
  for (const LayerSpec& layer : spec.blocks) {
    for (const auto& [name, size] :
         {std::pair("the MLP's width", layer.mlp.hidden_size),
          {"an expert's width", layer.experts ? layer.experts->hidden_size : 0},
          {"the size of a layer's own input", spec.per_layer_size}}) {
      if (size % ranks != 0) return fmt::format("must divide {} ({})", name, size);
    }
  }
  return {};
}

SharedColumns::SharedColumns(const ModelSpec& spec, int64_t ranks)
    : width(spec.layers() * spec.per_layer_size / ranks) {
  for (const LayerSpec& layer : spec.blocks) {
    const AttentionSpec& attention = layer.attention;
    if (attention.kv_source && keys_and_values.emplace(*attention.kv_source, width).second)
      width += 2 * heads_on_one_rank(attention.heads, ranks).kv_width();
  }
}

}  // namespace megalith
