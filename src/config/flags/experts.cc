#include "config/flags/experts.h"

#include "base/strings.h"
#include "model/config/common.h"

namespace megalith {
namespace {

// These choose how Megatron computes, and not what. Our router is always in fp32.
constexpr std::string_view kOnlyForSpeed =
    "--moe-token-dispatcher-type --moe-grouped-gemm --moe-use-legacy-grouped-gemm "
    "--moe-permute-fusion --moe-router-fusion --moe-shared-expert-overlap --moe-layer-recompute "
    "--moe-enable-deepep --moe-deepep-num-sms --moe-flex-dispatcher-backend --moe-router-dtype "
    "--moe-per-layer-logging --moe-expert-parallel-size";
constexpr std::string_view kOfMegatronDeepSpeed =
    "--topk --expert-interval --mlp-type --disable-moe-top2-2nd-expert-sampling";

void overlay_layer(const ExpertFlags& f, LayerSpec& layer) {
  ExpertsSpec& experts = layer.experts.value();
  experts.count = f.count.value_or(experts.count);
  experts.top_k = f.top_k.value_or(experts.top_k);
  experts.hidden_size = f.hidden_size.value_or(experts.hidden_size);
  layer.mlp.hidden_size = f.shared_size.value_or(layer.mlp.hidden_size);
  experts.gates_shared |= f.gates_shared;
  if (!f.score_function.empty()) {
    if (f.score_function != "softmax" && f.score_function != "sigmoid")
      refuse("--moe-router-score-function {} is not implemented; use softmax or sigmoid",
             f.score_function);
    experts.scoring.is_sigmoid = f.score_function == "sigmoid";
  }
  // Megatron normalises sigmoids whenever a token has several.
  if (experts.scoring.is_sigmoid) {
    experts.scoring.normalises = experts.top_k > 1;
  } else if (f.is_pre_softmax) {
    experts.scoring.normalises = false;
  }
}

}  // namespace

void add_expert_flags(FlagTable& table, ExpertFlags& f) {
  table.unstored.add("--num-experts", f.count, {0, 1 << 10},
                     "A mixture of this many experts in place of the MLP");
  table.unstored.add("--moe-router-topk", f.top_k, kSize, "Experts for a token (default 2)");
  table.unstored.add("--moe-ffn-hidden-size", f.hidden_size, kSize,
                     "Hidden size of an expert (default the MLP's)");
  table.unstored.add("--moe-layer-freq", "N", f.layer_period,
                     "Experts in every Nth layer only, from the first");
  table.unstored.add("--moe-router-score-function", "NAME", f.score_function,
                     "softmax (the default) or sigmoid");
  table.unstored.add("--moe-router-pre-softmax", f.is_pre_softmax,
                     "The softmax is over all the experts, and not the chosen ones");
  table.unstored.add("--moe-shared-expert-intermediate-size", f.shared_size, {0, kSize.most},
                     "Hidden size of an expert that every token uses");
  table.unstored.add("--moe-shared-expert-gate", f.gates_shared, "A sigmoid gates its output");
}

void overlay_experts(const ExpertFlags& f, ModelSpec& spec) {
  const bool is_new = !spec.first_experts();
  if (is_new && f.count.value_or(0) < 2) return;
  if (contains(f.layer_period, "["))
    refuse("--moe-layer-freq as a list is not implemented; give a number, or a --model-config");
  const int64_t period =
      f.layer_period.empty() ? 1 : integer_value("--moe-layer-freq", f.layer_period, kSize);
  for (int64_t index = 0; LayerSpec & layer : spec.blocks) {
    const bool is_wanted = index++ % period == 0;
    if (is_new || !f.layer_period.empty()) {
      if (!is_wanted) layer.experts.reset();
      if (is_wanted && !layer.experts)
        use_experts(layer, {.top_k = 2, .hidden_size = layer.mlp.hidden_size});
    }
    if (layer.experts) overlay_layer(f, layer);
  }
}

void add_router_flags(FlagTable& table, RouterFlags& f) {
  table.stored.add("--moe-aux-loss-coeff", "X", f.balance_weight,
                   "Weight of each layer's load-balancing loss, such as 1e-2 (default 0)");
  table.stored.add("--moe-router-load-balancing-type", "NAME", f.balancing,
                   "seq_aux_loss (the default) balances each sequence, and aux_loss each "
                   "micro-batch; or none");
  table.stored.add_custom("--moe-z-loss-coeff", Flag::Arity::kOne, "X",
                          "Weight of each router's z-loss, such as 1e-3 (default 0)",
                          [&f](const Values& values) {
                            f.z_weight = real_value("--moe-z-loss-coeff", values[0], kFraction);
                          });
}

RouterLosses choose_router_losses(const RouterFlags& f) {
  const std::string type = f.balancing.empty() ? "seq_aux_loss" : join(f.balancing, " ");
  if (type != "seq_aux_loss" && type != "aux_loss" && type != "none")
    refuse("--moe-router-load-balancing-type {} is not implemented; use seq_aux_loss", type);
  const double weight = f.balance_weight.empty()
                            ? 0
                            : real_value("--moe-aux-loss-coeff", join(f.balance_weight, " "), kAny);
  return {type == "none" ? 0 : float(weight), float(f.z_weight), type != "aux_loss"};
}

bool is_expert_flag(const std::string& flag) {
  ExpertFlags shape;
  RouterFlags losses;
  FlagTable ours;
  add_expert_flags(ours, shape);
  add_router_flags(ours, losses);
  return std::ranges::count(ours.flags(), flag, &Flag::name) > 0;
}

Values check_expert_flags(const Settings& given, const ModelSpec& spec) {
  const auto is_among = [](std::string_view list, const std::string& flag) {
    return std::ranges::count(words_of(list), flag) > 0;
  };
  Values idle, lacking;
  for (const auto& [flag, values] : given) {
    if (is_expert_flag(flag)) {
      if (flag != "--num-experts") idle.push_back(spelt(flag, values) + " (without experts)");
    } else if (flag.starts_with("--moe-") ? !is_among(kOnlyForSpeed, flag)
                                          : is_among(kOfMegatronDeepSpeed, flag)) {
      lacking.push_back(flag);
    }
  }
  if (!spec.first_experts()) return idle;
  if (!lacking.empty()) {
    refuse(
        "Megalith's experts drop no tokens and route by their scores alone, so they cannot follow "
        "{}; see the --moe- flags in --help",
        join(lacking, ", "));
  }
  return {};
}

}  // namespace megalith
