// Megatron's flags for a mixture of experts.
#pragma once

#include "config/flags/table.h"
#include "model/unit.h"

namespace megalith {

// The words are checked only if the model has experts, since a dense model's script may carry any.
struct ExpertFlags {
  std::optional<int64_t> count, top_k, hidden_size, shared_size;
  std::string layers, score_function;
  bool is_pre_softmax = false, gates_shared = false;
  std::optional<int64_t> groups, top_groups;
  std::optional<double> factor;
  bool has_choice_bias = false;  // It follows RouterFlags, which a checkpoint stores.
};
void add_expert_flags(FlagTable& table, ExpertFlags& flags);
// Whether each of `layers` has experts, by --moe-layer-freq: a period, or a list such as
// "[0]*3+[1]*58".
std::vector<bool> parse_expert_layers(std::string_view text, int64_t layers);
// Gives experts to a model that has none, if the flags ask for them, and changes those that it has.
void overlay_experts(const ExpertFlags& flags, ModelSpec& spec);

struct RouterFlags {
  Values balancing, balance_weight;  // Megatron takes lists.
  double z_weight = 0;
  bool moves_bias = false;
  std::optional<double> bias_rate;
};
void add_router_flags(FlagTable& table, RouterFlags& flags);
RouterLosses choose_router_losses(const RouterFlags& flags);

bool is_expert_flag(const std::string& flag);  // Whether it is one of those above.
// With experts, refuses the `given` flags that would change their maths and are not implemented.
// Without, returns those of ours that then have no effect.
Values check_expert_flags(const Settings& given, const ModelSpec& spec);

}  // namespace megalith
