#include "train/objective/objective.h"

#include "train/objective/dmc_retrofit.h"
#include "train/objective/dpo.h"
#include "train/objective/grpo.h"

namespace megalith {

bool Objective::load_step(const RunState& state, int64_t samples) {
  runner_.load_batch(*data_[0], state.consumed_samples, samples, state.loss_scale.value);
  return !runner_.consensus().signal();
}

std::optional<Evaluation> Objective::evaluate(Split split, int64_t first, int64_t count) {
  return megalith::evaluate(runner_, *data(split), first, count);
}

std::unique_ptr<Objective> make_objective(const Job& job, const Model& model, StepRunner& runner) {
  if (job.recipe.dpo_beta) return make_dpo(job, model, runner);
  if (job.recipe.rollouts) return make_grpo(job, model, runner);
  if (job.recipe.dmc) return make_dmc_retrofit(job, model, runner);
  return std::make_unique<Objective>(job, runner);
}

}  // namespace megalith
