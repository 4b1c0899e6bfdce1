// DeepSeek-V3: latent attention, and after its first layers a shared expert beside many that a
// sigmoid router chooses by groups.
#include "model/config/common.h"

namespace megalith {
namespace {

void read_latent_attention(ConfigReader& keys, ModelSpec& spec) {
  const auto bounded = [&](const std::string& key) {
    return std::clamp<int64_t>(keys.size(key), -1, 1 << 20);
  };
  const LatentSpec latent{.query_rank = keys.size("q_lora_rank", 0),
                          .kv_rank = keys.size("kv_lora_rank"),
                          .head = {bounded("qk_nope_head_dim"), bounded("qk_rope_head_dim"),
                                   bounded("v_head_dim"), keys.flag("rope_interleave", true)},
                          .query_factor = latent_query_factor(rope_settings(keys), keys.origin())};
  keys.use("qk_head_dim");  // transformers saves this sum.
  const int64_t heads = spec.heads().query;
  if (spec.heads().kv != heads)
    keys.unsupported("num_key_value_heads", "it must equal num_attention_heads");
  const RotarySpec rotary =
      read_rotary(keys, {keys.real("rope_theta", 10000)}, latent.head.rotary, spec.max_positions);
  if (rotary.channels != latent.head.rotary)
    keys.unsupported("partial_rotary_factor", "use qk_rope_head_dim");
  for (LayerSpec& layer : spec.blocks) {
    layer.attention.heads.size = latent.head.size();
    layer.attention.rotary = rotary;
    layer.attention.latent = latent;
  }
}

void read_deepseek_v3(ConfigReader& keys, ModelConfig& config) {
  ModelSpec& spec = config.spec;
  read_llama_layers(keys, config);
  read_attention_bias(keys, spec);
  read_latent_attention(keys, spec);

  ExpertsSpec experts = read_experts(keys, keys.size("n_routed_experts", 256), 8);
  experts.hidden_size = keys.size("moe_intermediate_size", 2048);
  experts.has_choice_bias = true;
  experts.scoring = {.is_sigmoid = true,
                     .normalises = keys.flag("norm_topk_prob", true),
                     .factor = float(keys.real("routed_scaling_factor", 2.5))};
  if (const int64_t groups = keys.size("n_group", 8), top = keys.size("topk_group", 4);
      groups != top)
    std::tie(experts.scoring.groups, experts.scoring.top_groups, experts.scoring.group_best) =
        std::tuple(groups, top, 2);
  // DeepSeek's own code reads these three, and transformers assumes their usual values.
  if (keys.word("scoring_func", "sigmoid") != "sigmoid")
    keys.unsupported("scoring_func", "use sigmoid");
  if (keys.word("topk_method", "noaux_tc") != "noaux_tc")
    keys.unsupported("topk_method", "use noaux_tc");
  if (keys.size("moe_layer_freq", 1) != 1) keys.unsupported("moe_layer_freq", "use 1");

  const int64_t shared = std::clamp<int64_t>(keys.size("n_shared_experts", 1), -1, 1 << 10) *
                         std::clamp<int64_t>(experts.hidden_size, 0, 1 << 20);
  const int64_t dense =
      std::clamp<int64_t>(keys.size("first_k_dense_replace", 3), 0, spec.layers());
  for (LayerSpec& layer : std::span(spec.blocks).subspan(dense))
    use_experts(layer, experts, shared);
}

Json write_deepseek_v3(const ModelSpec& spec, const DropoutProbabilities& dropout) {
  const AttentionSpec& attention = spec.blocks.at(0).attention;
  const LatentSpec latent = attention.latent.value_or(LatentSpec());
  const ExpertsSpec experts =
      spec.first_experts().value_or(ExpertsSpec{.count = 1, .top_k = 1, .hidden_size = 1});
  Json json = write_llama_like(spec, dropout);
  json.update(
      {{"head_dim", latent.head.rotary},
       {"rope_scaling", attention.latent ? write_latent_yarn(attention) : Json()},
       {"q_lora_rank", latent.query_rank > 0 ? Json(latent.query_rank) : Json()},
       {"kv_lora_rank", latent.kv_rank},
       {"qk_nope_head_dim", latent.head.plain},
       {"qk_rope_head_dim", latent.head.rotary},
       {"v_head_dim", latent.head.value},
       {"first_k_dense_replace",
        std::ranges::count_if(spec.blocks, [](const LayerSpec& layer) { return !layer.experts; })},
       {"n_routed_experts", experts.count},
       {"num_experts_per_tok", experts.top_k},
       {"moe_intermediate_size", experts.hidden_size},
       {"n_shared_experts", spec.blocks.back().mlp.hidden_size / experts.hidden_size},
       {"norm_topk_prob", experts.scoring.normalises},
       {"routed_scaling_factor", experts.scoring.factor},
       {"n_group", std::max<int64_t>(experts.scoring.groups, 1)},
       {"topk_group", std::max<int64_t>(experts.scoring.top_groups, 1)},
       {"num_nextn_predict_layers", 0}});
  return json;
}

}  // namespace

Family deepseek_v3_family() {
  return {.model_type = "deepseek_v3",
          .architecture = "DeepseekV3ForCausalLM",
          .defaults = R"({"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
                          "num_hidden_layers": 61, "num_attention_heads": 128, "head_dim": 64,
                          "num_key_value_heads": 128, "max_position_embeddings": 4096,
                          "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                          "qk_rope_head_dim": 64, "v_head_dim": 128, "eos_token_id": 1})",
          .read = read_deepseek_v3,
          .write = write_deepseek_v3,
          .names = llama_tensor_names()
                       .with(qwen_expert_names())
                       .with({{"attention.query_down", "self_attn.q_a_proj"},
                              {"attention.query_norm", "self_attn.q_a_layernorm"},
                              {"attention.query_up", "self_attn.q_b_proj"},
                              {"attention.kv_down", "self_attn.kv_a_proj_with_mqa"},
                              {"attention.kv_norm", "self_attn.kv_a_layernorm"},
                              {"attention.kv_up", "self_attn.kv_b_proj"},
                              {"experts.choice_bias", "mlp.gate.e_score_correction_bias"},
                              {"shared.gate", "mlp.shared_experts.gate_proj"},
                              {"shared.value", "mlp.shared_experts.up_proj"},
                              {"shared.down", "mlp.shared_experts.down_proj"}})};
}

}  // namespace megalith
