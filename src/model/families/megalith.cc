// Our own family. It covers every model that train's flags can describe, and is used for those that
// no class of transformers can express.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_own_experts(ConfigReader& keys, ModelSpec& spec) {
  ExpertsSpec experts = read_experts(keys, 0, 2);
  if (experts.count == 0) return;
  experts.hidden_size = keys.size("moe_intermediate_size");
  experts.scoring = {keys.flag("sigmoid_router", false), keys.flag("norm_topk_prob", true),
                     float(keys.real("routed_scaling_factor", 1)), keys.size("n_group", 0),
                     keys.size("topk_group", 0)};
  if (Scoring& scoring = experts.scoring; scoring.top_groups > 0)
    scoring.group_best = experts.top_k / scoring.top_groups;
  experts.has_choice_bias = keys.flag("expert_bias", false);
  const int64_t shared_size = keys.size("shared_expert_intermediate_size", 0);
  experts.gates_shared = keys.flag("shared_expert_gate", false) && shared_size > 0;
  const int64_t period = std::clamp<int64_t>(keys.size("moe_layer_freq", 1), 1, spec.layers());
  const std::vector<bool> is_dense = read_dense_layers(keys, spec.layers());
  for (int64_t layer = 0; layer < spec.layers(); layer += period) {
    if (!is_dense[layer]) use_experts(spec.blocks[layer], experts, shared_size);
  }
}

void write_own_experts(const ModelSpec& spec, const ExpertsSpec& experts, Json& json) {
  const auto has_experts = [](const LayerSpec& layer) { return layer.experts.has_value(); };
  json.update({{"intermediate_size", experts.hidden_size},
               {"num_experts", experts.count},
               {"num_experts_per_tok", experts.top_k},
               {"moe_intermediate_size", experts.hidden_size},
               {"sigmoid_router", experts.scoring.is_sigmoid},
               {"norm_topk_prob", experts.scoring.normalises},
               {"routed_scaling_factor", experts.scoring.factor},
               {"n_group", experts.scoring.groups},
               {"topk_group", experts.scoring.top_groups},
               {"expert_bias", experts.has_choice_bias},
               {"shared_expert_intermediate_size",
                std::ranges::find_if(spec.blocks, has_experts)->mlp.hidden_size},
               {"shared_expert_gate", experts.gates_shared}});
  write_dense_layers(spec, json);
}

void read_megalith(ConfigReader& keys, ModelConfig& config) {
  ModelSpec& spec = config.spec;
  LayerSpec layer = read_sizes(keys, spec);
  AttentionSpec& attention = layer.attention;
  attention.heads.kv = keys.size("num_key_value_heads");
  attention.heads.size = keys.size("head_dim");
  attention.qkv_bias = keys.flag("qkv_bias", false);
  attention.out_bias = keys.flag("attention_out_bias", false);
  attention.qk_norm = keys.flag("qk_norm", false);
  layer.norm = {keys.flag("rms_norm", false) ? NormKind::kRms : NormKind::kLayer,
                keys.real("norm_eps", 1e-5)};
  layer.mlp.activation = keys.word("hidden_act", "") == "silu"
                             ? ActivationKind::kSwiglu
                             : read_gelu(keys, "hidden_act", "gelu");
  layer.mlp.bias = keys.flag("mlp_bias", false);
  layer.parallel_residual = keys.flag("use_parallel_residual", false);
  const std::string positions = keys.word("position_embedding_type", "none");
  spec.learned_positions = positions == "learned_absolute";
  if (positions == "rope") {
    attention.rotary =
        read_rotary(keys, {keys.real("rope_theta", 10000), keys.real("partial_rotary_factor", 1)},
                    attention.heads.size, spec.max_positions);
  } else if (!spec.learned_positions && positions != "none") {
    keys.unsupported("position_embedding_type", "the types are learned_absolute, rope and none");
  }
  spec.set_layers(keys.size("num_hidden_layers"), layer, keys.origin());
  read_own_experts(keys, spec);
  read_windows(
      keys, [](int64_t) { return true; }, spec);
  const double hidden = keys.probability("hidden_dropout", 0);
  config.dropout = {hidden, hidden, keys.probability("attention_dropout", 0)};
}

Json write_megalith(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  constexpr const char* kPositions[] = {"learned_absolute", "rope", "none"};
  const LayerSpec& layer = spec.blocks.at(0);
  Json json = write_llama_like(spec, dropout);
  json.erase("rms_norm_eps");
  json.update({{"norm_eps", layer.norm.epsilon}, {"mlp_bias", layer.mlp.bias}});
  write_windows(spec, /*with_layer_types=*/true, json);
  json.update({{"rms_norm", layer.norm.kind == NormKind::kRms},
               {"position_embedding_type", kPositions[int(spec.positions())]},
               {"qkv_bias", layer.attention.qkv_bias},
               {"attention_out_bias", layer.attention.out_bias},
               {"qk_norm", layer.attention.qk_norm},
               {"use_parallel_residual", layer.parallel_residual},
               {"hidden_dropout", dropout.hidden}});
  if (const auto experts = spec.first_experts()) write_own_experts(spec, *experts, json);
  if (spec.first_rotary()) json["partial_rotary_factor"] = rotary_fraction(spec);
  return json;
}

}  // namespace

Family megalith_family() {
  // These module names are for adapters, as PEFT's target_modules. The weights keep our own names.
  return {.model_type = "megalith",
          .architecture = "MegalithForCausalLM",
          .defaults = R"({"sliding_window": 4096})",
          .read = read_megalith,
          .write = write_megalith,
          .names = llama_tensor_names().with({{"mlp.up", "mlp.up_proj"}})};
}

}  // namespace megalith
