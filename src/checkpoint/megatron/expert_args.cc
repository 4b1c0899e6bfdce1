#include "checkpoint/megatron/expert_args.h"

#include "config/flags/experts.h"
#include "config/flags/latent.h"
#include "model/config/rope.h"

namespace megalith {
namespace {

constexpr int64_t kUsualOriginalPositions = 4096;

void set_arguments(pickled::Dict& args, const pickled::Dict& more) {
  for (const auto& entry : more) {
    std::erase_if(args, [&](const auto& old) { return old.first == entry.first; });
    args.push_back(entry);
  }
}

pickled::Dict latent_arguments(const AttentionSpec& attention) {
  using namespace pickled;
  const LatentSpec& latent = attention.latent.value();
  Json yarn = write_latent_yarn(attention);
  const bool scales = !yarn.is_null();
  if (!scales) yarn = Json::object();
  return {{"multi_latent_attention", boolean(true)},
          {"qk_layernorm", boolean(true)},
          {"q_lora_rank", latent.query_rank > 0 ? integer(latent.query_rank) : none()},
          {"kv_lora_rank", integer(latent.kv_rank)},
          {"qk_head_dim", integer(latent.head.plain)},
          {"qk_pos_emb_head_dim", integer(latent.head.rotary)},
          {"v_head_dim", integer(latent.head.value)},
          {"kv_channels", integer(latent.head.value)},
          {"rotary_percent", real(1)},
          {"rope_type", text(scales ? "yarn" : "rope")},
          {"rotary_scaling_factor", real(yarn.value("factor", 1.0))},
          {"original_max_position_embeddings",
           integer(yarn.value("original_max_position_embeddings", kUsualOriginalPositions))},
          {"mscale", real(yarn.value("mscale", 1.0))},
          {"mscale_all_dim", real(yarn.value("mscale_all_dim", 0.0))}};
}

}  // namespace

// The arguments mean what the flags of the same names do.
void read_expert_args(const StoredArgs& args, ModelSpec& spec) {
  if (!args.flag("num_experts") || args["num_experts"].str() == "[1]") return;
  if (!args["num_experts"].count())
    args.unsupported("num_experts", "Megatron-DeepSpeed's experts, which drop tokens");
  for (const std::string_view name :
       {"moe_expert_capacity_factor", "moe_input_jitter_eps", "moe_apply_probs_on_input",
        "moe_latent_size", "moe_use_legacy_grouped_gemm"}) {
    if (args.flag(name)) args.unsupported(name, "another kind of experts");
  }
  if (args["moe_router_load_balancing_type"].str().find("sinkhorn") != std::string::npos)
    args.unsupported("moe_router_load_balancing_type", "Sinkhorn's routing");
  if (args.flag("add_bias_linear", true)) args.unsupported("add_bias_linear", "biases in experts");

  const auto given = [&](std::string_view name) {
    return args.flag(name) ? std::optional(args.size({name})) : std::nullopt;
  };
  const PyValue& period = args["moe_layer_freq"];
  const auto listed = period.counts(spec.blocks.size());
  const ExpertFlags flags{
      .count = given("num_experts"),
      .top_k = given("moe_router_topk"),
      .hidden_size = given("moe_ffn_hidden_size"),
      .shared_size = given("moe_shared_expert_intermediate_size"),
      .layers = period.is_none()            ? ""
                : period.count() || !listed ? period.str()
                                            : fmt::format("[{}]", fmt::join(*listed, ",")),
      .score_function =
          args.flag("moe_router_score_function") ? args["moe_router_score_function"].str() : "",
      .is_pre_softmax = args.flag("moe_router_pre_softmax"),
      .gates_shared =
          args.flag("moe_shared_expert_gate") && args.flag("moe_shared_expert_intermediate_size"),
      .groups = given("moe_router_num_groups"),
      .top_groups = given("moe_router_group_topk"),
      .factor = args.real({"moe_router_topk_scaling_factor"}, 1),
      .has_choice_bias = args.flag("moe_router_enable_expert_bias")};
  overlay_experts(flags, spec);
}

void read_latent_attention_args(const StoredArgs& args, ModelSpec& spec) {
  if (!args.flag("multi_latent_attention")) return;
  if (!args.flag("qk_layernorm"))
    args.unsupported("qk_layernorm", "latent attention without norms");
  if (spec.final_norm.epsilon != 1e-6)
    args.unsupported("norm_epsilon", "the norms of latent attention take 1e-6");
  constexpr Range kWeights{0, 1e3};
  overlay_latent_attention(
      {.on = true,
       .query_rank =
           args.flag("q_lora_rank") ? std::optional(args.size({"q_lora_rank"})) : std::nullopt,
       .kv_rank = args.size({"kv_lora_rank"}),
       .plain_size = args.size({"qk_head_dim"}),
       .rotary_size = args.size({"qk_pos_emb_head_dim"}),
       .value_size = args.size({"v_head_dim"}),
       .rope_type = args["rope_type"].str() == "rope" ? "rope" : "yarn",
       .factor = args.real({"rotary_scaling_factor"}, 1),
       .mscale = args.real({"mscale"}, 1, kWeights),
       .mscale_all_dim = args.real({"mscale_all_dim"}, 0, kWeights),
       .original_positions =
           args.size({"original_max_position_embeddings"}, kUsualOriginalPositions)},
      spec);
}

void add_expert_args(const ModelSpec& spec, pickled::Dict& args) {
  using namespace pickled;
  if (spec.blocks[0].attention.latent)
    set_arguments(args, latent_arguments(spec.blocks[0].attention));
  const std::optional<ExpertsSpec> experts = spec.first_experts();
  if (!experts) return;
  int64_t dense_size = experts->hidden_size, shared_size = 0;
  std::vector<std::string> layers;
  for (const LayerSpec& layer : spec.blocks) {
    (layer.experts ? shared_size : dense_size) = layer.mlp.hidden_size;
    layers.push_back(integer(layer.experts ? 1 : 0));
  }
  const Scoring& scoring = experts->scoring;
  const auto or_none = [](int64_t size) { return size > 0 ? integer(size) : none(); };
  set_arguments(
      args,
      {{"num_experts", integer(experts->count)},
       {"ffn_hidden_size", integer(dense_size)},
       {"moe_ffn_hidden_size", integer(experts->hidden_size)},
       {"moe_layer_freq", std::ranges::count(layers, integer(0)) > 0 ? list(layers) : integer(1)},
       {"moe_router_topk", integer(experts->top_k)},
       {"moe_router_score_function", text(scoring.is_sigmoid ? "sigmoid" : "softmax")},
       {"moe_router_pre_softmax", boolean(!scoring.is_sigmoid && !scoring.normalises)},
       {"moe_router_topk_scaling_factor", scoring.factor == 1 ? none() : real(scoring.factor)},
       {"moe_router_num_groups", or_none(scoring.groups)},
       {"moe_router_group_topk", or_none(scoring.top_groups)},
       {"moe_router_enable_expert_bias", boolean(experts->has_choice_bias)},
       {"moe_shared_expert_intermediate_size", or_none(shared_size)},
       {"moe_shared_expert_gate", boolean(experts->gates_shared)},
       {"moe_grouped_gemm", boolean(true)},
       {"expert_model_parallel_size", integer(1)}});
}

}  // namespace megalith
