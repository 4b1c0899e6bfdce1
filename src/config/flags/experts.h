// Megatron's flags for a mixture of experts.
#pragma once

#include "config/flags/table.h"
#include "model/unit.h"

namespace megalith {

// The words are checked only if the model has experts, since a dense model's script may carry any.
struct ExpertFlags {
  std::optional<int64_t> count, top_k, hidden_size, shared_size;
  std::string layer_period, score_function;
  bool is_pre_softmax = false, gates_shared = false;
};
void add_expert_flags(FlagTable& table, ExpertFlags& flags);
// Gives experts to a model that has none, if the flags ask for them, and changes those that it has.
void overlay_experts(const ExpertFlags& flags, ModelSpec& spec);

struct RouterFlags {
  Values balancing, balance_weight;  // Megatron takes lists.
  double z_weight = 0;
};
void add_router_flags(FlagTable& table, RouterFlags& flags);
RouterLosses choose_router_losses(const RouterFlags& flags);

bool is_expert_flag(const std::string& flag);  // Whether it is one of those above.
// With experts, refuses the `given` flags that would change their maths and are not implemented.
// Without, returns those of ours that then have no effect.
Values check_expert_flags(const Settings& given, const ModelSpec& spec);

}  // namespace megalith
