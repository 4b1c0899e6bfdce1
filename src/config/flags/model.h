// Megatron's flags for a model's shape.
#pragma once

#include "config/flags/experts.h"
#include "config/flags/latent.h"

namespace megalith {

struct ModelFlags {
  std::optional<int64_t> layers, hidden_size, ffn_hidden_size, heads, kv_heads, head_size,
      max_positions, vocab;
  std::optional<int64_t> window;
  std::vector<int64_t> window_layers;  // Empty means all layers.
  std::optional<NormKind> norm;
  std::optional<Positions> positions;
  std::optional<double> norm_epsilon, rotary_percent, rotary_base, rotary_factor, llama3_factor;
  bool grouped_queries = false, swiglu = false, tanh_gelu = false, unfused_gelu = false;
  bool rotary = false, llama3_scaling = false, no_biases = false, qkv_bias = false;
  bool attention_bias = false, mlp_bias = false, no_position_table = false;
  bool qk_norm = false, parallel_residual = false, untied = false;
  LatentFlags latent;
  ExpertFlags experts;
};

void add_model_flags(FlagTable& table, ModelFlags& flags);

// The spec of a new model. An unset flag takes Megatron's default, or ours if Megatron has none.
ModelSpec new_spec(const ModelFlags& flags, int64_t vocab, int64_t sequence_length);

// The `given` flags that configure a feature that the model lacks, each with the reason.
Values unused_model_flags(const Settings& given, const ModelSpec& spec);

// The rotary settings of the layers that see the furthest. The rotary flags speak of these.
std::optional<RotarySpec> long_range_rotary(const ModelSpec& spec);
// With the base and the scaling that the flags give.
RotarySpec with_rotary_flags(ModelFlags flags, RotarySpec rotary);

// The spec of a loaded model. Refuses any `given` flag that contradicts it.
ModelSpec confirmed_spec(const Settings& given, const ModelSpec& loaded);

}  // namespace megalith
