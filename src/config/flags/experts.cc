#include "config/flags/experts.h"

#include <cstring>
#include <utility>

#include "base/strings.h"
#include "model/config/common.h"

namespace megalith {
namespace {

// These choose how Megatron computes, and not what, unless it drops tokens. Our router is always in
// fp32.
constexpr std::string_view kOnlyForSpeed =
    "--moe-token-dispatcher-type --moe-grouped-gemm --moe-use-legacy-grouped-gemm "
    "--moe-permute-fusion --moe-router-fusion --moe-shared-expert-overlap --moe-layer-recompute "
    "--moe-enable-deepep --moe-deepep-num-sms --moe-flex-dispatcher-backend --moe-router-dtype "
    "--moe-token-drop-policy --moe-per-layer-logging --moe-router-padding-for-fp8 "
    "--moe-router-padding-for-quantization";
constexpr std::string_view kOfMegatronDeepSpeed =
    "--topk --expert-interval --mlp-type --disable-moe-top2-2nd-expert-sampling";

void overlay_layer(const ExpertFlags& f, LayerSpec& layer) {
  ExpertsSpec& experts = layer.experts.value();
  Scoring& scoring = experts.scoring;
  experts.count = f.count.value_or(experts.count);
  experts.top_k = f.top_k.value_or(experts.top_k);
  experts.hidden_size = f.hidden_size.value_or(experts.hidden_size);
  layer.mlp.hidden_size = f.shared_size.value_or(layer.mlp.hidden_size);
  experts.gates_shared |= f.gates_shared;
  if (!f.score_function.empty()) {
    if (f.score_function != "softmax" && f.score_function != "sigmoid")
      refuse("--moe-router-score-function {} is not implemented; use softmax or sigmoid",
             f.score_function);
    scoring.is_sigmoid = f.score_function == "sigmoid";
    // Megatron normalises sigmoids whenever a token has several.
    if (scoring.is_sigmoid) scoring.normalises = experts.top_k > 1;
  }
  if (f.is_pre_softmax && !scoring.is_sigmoid) scoring.normalises = false;
  scoring.factor = float(f.factor.value_or(scoring.factor));
  experts.has_choice_bias |= f.has_choice_bias;

  const int64_t groups = f.groups.value_or(scoring.groups),
                top_groups = f.top_groups.value_or(scoring.top_groups);
  if (groups == top_groups) scoring.groups = scoring.top_groups = scoring.group_best = 0;
  if (top_groups == 0 || groups == top_groups ||
      std::pair(groups, top_groups) == std::pair(scoring.groups, scoring.top_groups))
    return;
  if (groups == 0) refuse("--moe-router-group-topk needs --moe-router-num-groups; add it");
  std::tie(scoring.groups, scoring.top_groups, scoring.group_best) =
      std::tuple(groups, top_groups, experts.top_k / top_groups);
}

// Python's lists of 0 and 1, with +, * and brackets.
class LayerListParser {
 public:
  explicit LayerListParser(std::string_view text) : text_(text) {
    std::ranges::copy_if(text, std::back_inserter(rest_),
                         [](char c) { return !std::strchr(" \"'", c); });
  }

  std::vector<bool> parse() {
    std::vector<bool> list = sum(0);
    require(at_ == rest_.size());
    return list;
  }

 private:
  static constexpr int64_t kMostLayers = 1 << 12, kDeepest = 16;

  void require(bool holds) const {
    if (!holds)
      refuse("--moe-layer-freq {:.80} is no number or list of layers; write 2, or [0]*3+[1]*58",
             text_);
  }
  bool take(char wanted) { return at_ < rest_.size() && rest_[at_] == wanted && ++at_ > 0; }

  std::vector<bool> sum(int depth) {
    std::vector<bool> all;
    do {
      const std::vector<bool> term = list(depth);
      int64_t times = 1;
      while (take('*')) require((times *= number()) <= kMostLayers);
      require(std::ssize(all) + times * std::ssize(term) <= kMostLayers);
      while (times-- > 0) all.insert(all.end(), term.begin(), term.end());
    } while (take('+'));
    return all;
  }

  std::vector<bool> list(int depth) {
    std::vector<bool> items;
    if (take('(')) {
      require(depth < kDeepest);
      items = sum(depth + 1);
      require(take(')'));
      return items;
    }
    require(take('['));
    do {
      items.push_back(take('1'));
      require(items.back() || take('0'));
    } while (take(','));
    require(take(']'));
    return items;
  }

  int64_t number() {
    const size_t first =
        std::exchange(at_, std::min(rest_.find_first_not_of("0123456789", at_), rest_.size()));
    const int64_t value = parse_integer(rest_.substr(first, at_ - first)).value_or(-1);
    require(value >= 0 && value <= kMostLayers);
    return value;
  }

  std::string_view text_;
  std::string rest_;
  size_t at_ = 0;
};

}  // namespace

void add_expert_flags(FlagTable& table, ExpertFlags& f) {
  table.unstored.add("--num-experts", f.count, {0, 1 << 10},
                     "A mixture of this many experts in place of the MLP");
  table.unstored.add("--moe-router-topk", f.top_k, kSize, "Experts for a token (default 2)");
  table.unstored.add("--moe-ffn-hidden-size", f.hidden_size, kSize,
                     "Hidden size of an expert (default the MLP's)");
  table.unstored.add("--moe-layer-freq", "N", f.layers,
                     "Experts in every Nth layer only, or by a list such as [0]*3+[1]*58");
  table.unstored.add("--moe-router-score-function", "NAME", f.score_function,
                     "softmax (the default) or sigmoid");
  table.unstored.add("--moe-router-pre-softmax", f.is_pre_softmax,
                     "The softmax is over all the experts, and not the chosen ones");
  table.unstored.add("--moe-router-topk-scaling-factor", f.factor, {1e-30, 1e30},
                     "Multiplies the chosen experts' weights");
  table.unstored.add("--moe-router-num-groups", f.groups, kSize,
                     "The experts form this many groups");
  table.unstored.add("--moe-router-group-topk", f.top_groups, kSize,
                     "Groups that a token may choose from");
  table.unstored.add("--moe-shared-expert-intermediate-size", f.shared_size, {0, kSize.most},
                     "Hidden size of an expert that every token uses");
  table.unstored.add("--moe-shared-expert-gate", f.gates_shared, "A sigmoid gates its output");
}

std::vector<bool> parse_expert_layers(std::string_view text, int64_t layers) {
  std::vector<bool> list(layers);
  if (!contains(text, "[")) {
    const int64_t period =
        text.empty() ? 1 : integer_value("--moe-layer-freq", std::string(text), kSize);
    for (int64_t layer = 0; layer < layers; layer += period) list[layer] = true;
    return list;
  }
  list = LayerListParser(text).parse();
  if (std::ssize(list) != layers)
    refuse("--moe-layer-freq lists {} layers, and the model has {}; list them all", list.size(),
           layers);
  return list;
}

void overlay_experts(const ExpertFlags& f, ModelSpec& spec) {
  const bool is_new = !spec.first_experts();
  if (is_new && f.count.value_or(0) < 2) return;
  const std::vector<bool> wanted = parse_expert_layers(f.layers, spec.layers());
  for (int64_t index = 0; LayerSpec & layer : spec.blocks) {
    const bool is_wanted = wanted[index++];
    if (is_new || !f.layers.empty()) {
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
                   "micro-batch; or global_aux_loss, or none");
  table.stored.add("--moe-router-enable-expert-bias", f.moves_bias,
                   "Balance by a bias on the choice of experts, as DeepSeek-V3 does");
  table.stored.add("--moe-router-bias-update-rate", f.bias_rate, kFraction,
                   "How far a step moves that bias (default 1e-3)");
  table.stored.add_custom("--moe-z-loss-coeff", Flag::Arity::kOne, "X",
                          "Weight of each router's z-loss, such as 1e-3 (default 0)",
                          [&f](const Values& values) {
                            f.z_weight = real_value("--moe-z-loss-coeff", values[0], kFraction);
                          });
}

RouterLosses choose_router_losses(const RouterFlags& f) {
  const std::string type = f.balancing.empty() ? "seq_aux_loss" : join(f.balancing, " ");
  if (type != "seq_aux_loss" && type != "aux_loss" && type != "global_aux_loss" && type != "none")
    refuse("--moe-router-load-balancing-type {} is not implemented; use seq_aux_loss", type);
  const double weight = f.balance_weight.empty()
                            ? 0
                            : real_value("--moe-aux-loss-coeff", join(f.balance_weight, " "), kAny);
  using enum RouterLosses::Loads;
  return {type == "none" ? 0 : float(weight), float(f.z_weight),
          type == "aux_loss"          ? kOfMicroBatch
          : type == "global_aux_loss" ? kOfStep
                                      : kOfSequence,
          f.moves_bias ? float(f.bias_rate.value_or(1e-3)) : 0};
}

bool is_expert_flag(const std::string& flag) {
  static const std::set<std::string> kNames = [] {
    ExpertFlags shape;
    RouterFlags losses;
    FlagTable ours;
    add_expert_flags(ours, shape);
    add_router_flags(ours, losses);
    std::set<std::string> names;
    for (const Flag& each : ours.flags()) names.insert(each.name);
    return names;
  }();
  return kNames.contains(flag);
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
        "Megalith cannot follow {}: its experts drop no tokens, and take only the --moe- flags in "
        "--help and those that tune Megatron's speed; check the spelling",
        join(lacking, ", "));
  }
  if (given.contains("--moe-router-num-groups") && !given.contains("--moe-router-group-topk") &&
      spec.first_experts().value().scoring.groups == 0)
    return {"--moe-router-num-groups (without --moe-router-group-topk)"};
  return {};
}

}  // namespace megalith
