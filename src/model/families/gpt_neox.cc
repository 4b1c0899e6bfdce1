// GPT-NeoX and Pythia.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_gpt_neox(ConfigReader& keys, ModelConfig& config) {
  ModelSpec& spec = config.spec;
  LayerSpec layer = read_sizes(keys, spec);
  AttentionSpec& attention = layer.attention;
  const int64_t head_size = attention.heads.size =
      even_head_size(keys, "num_attention_heads", spec.hidden_size, attention.heads.query);
  if (keys.size("head_dim", head_size) != head_size)
    keys.unsupported("head_dim", "in this family it is the hidden size over the heads");
  attention.qkv_bias = attention.out_bias = keys.flag("attention_bias", true);
  // A top-level rope_theta or partial_rotary_factor means nothing to this family.
  attention.rotary =
      read_rotary(keys, {keys.real("rotary_emb_base", 10000), keys.real("rotary_pct", 0.25)},
                  head_size, spec.max_positions);
  layer.norm.epsilon = keys.real("layer_norm_eps", 1e-5);
  layer.mlp.activation = read_gelu(keys, "hidden_act", "gelu");
  layer.mlp.bias = true;
  layer.parallel_residual = keys.flag("use_parallel_residual", true);
  spec.set_layers(keys.size("num_hidden_layers"), layer, keys.origin());
  const double hidden = keys.probability("hidden_dropout", 0);
  config.dropout = {hidden, hidden, keys.probability("attention_dropout", 0)};
}

Json write_gpt_neox(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  const LayerSpec& layer = spec.blocks.at(0);
  Json json = write_sizes(spec, dropout);
  json.update({{"layer_norm_eps", layer.norm.epsilon},
               {"attention_bias", layer.attention.qkv_bias},
               {"use_parallel_residual", layer.parallel_residual},
               {"rotary_emb_base", spec.first_rotary().value_or(RotarySpec()).base},
               {"rotary_pct", rotary_fraction(spec)},
               {"hidden_dropout", dropout.hidden}});
  return json;
}

}  // namespace

Family gpt_neox_family() {
  using enum Arrangement;
  return {.model_type = "gpt_neox",
          .architecture = "GPTNeoXForCausalLM",
          .read = read_gpt_neox,
          .write = write_gpt_neox,
          .names = {"gpt_neox.layers.",
                    {{"tokens", "gpt_neox.embed_in"},
                     {"norm1", "input_layernorm"},
                     {"attention.qkv", "attention.query_key_value", kByHead},
                     {"attention.out", "attention.dense"},
                     {"norm2", "post_attention_layernorm"},
                     {"mlp.up", "mlp.dense_h_to_4h"},
                     {"mlp.down", "mlp.dense_4h_to_h"},
                     {"final_norm", "gpt_neox.final_layer_norm"},
                     {"head", "embed_out"}}}};
}

}  // namespace megalith
