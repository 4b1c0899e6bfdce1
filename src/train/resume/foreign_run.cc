#include "train/resume/foreign_run.h"

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/reshard/shard_loader.h"

namespace megalith {
namespace {

bool is_neox(const Checkpoint& source) { return source.format().starts_with("GPT-NeoX"); }

}  // namespace

Settings flags_to_confirm(const Checkpoint& source, const Resolution& given) {
  Settings stated = given.stated();
  if (!is_neox(source)) return stated;
  // Earlier versions of GPT-NeoX gave a gated MLP other sizes for the same YAML, so the size is
  // taken from the tensors.
  const MlpSpec& mlp = source.config().spec.blocks.at(0).mlp;
  for (const std::string flag : {"--ffn-hidden-size", "--add-mlp-bias"}) {
    if (mlp.gated() && given.origins.contains(flag)) stated.erase(flag);
  }
  if (mlp.bias && stated.contains("--disable-bias-linear")) stated["--add-mlp-bias"];
  return stated;
}

RunState state_to_continue(const Checkpoint& source, const Recipe& recipe) {
  RunState state = source.foreign_state().value();
  // GPT-NeoX's position in the data follows from the step, whatever count DeepSpeed has stored.
  if (state.consumed_samples == 0 || is_neox(source)) {
    if (double(std::max(state.iteration, state.updates)) * double(recipe.batch.full) > 0x1p53) {
      refuse("{} claims to be at iteration {}; add --finetune to take only its weights",
             source.folder().string(), state.iteration);
    }
    state.consumed_samples = state.iteration * recipe.batch.full;
    state.updated_samples = state.updates * recipe.batch.full;
  }
  return state;
}

AdamState require_adam(const Checkpoint& source) {
  try {
    return source.foreign_adam(table_of(source.config().spec));
  } catch (const Error& error) {
    const std::string_view message = error.what();
    throw Error(
        error.status(), error.cause(),
        fmt::format("this run cannot go on as it was without Adam's moments, and {}; add "
                    "--no-load-optim to start them afresh, or --finetune to begin a new run",
                    message.substr(0, message.rfind("; "))));
  }
}

void continue_optimizer(const Checkpoint& source, const Model& model, const Recipe& recipe,
                        RunState& state) {
  const AdamState adam = require_adam(source);
  const ParamTable own = table_of(source.config().spec);
  const ParamTable& table = model.params().table();
  if (Weights masters = adam.masters; masters.empty()) {
    source.load_weights(model, recipe.seed);
  } else {
    const Weights weights = source.unchecked_weights(own);
    for (const Param param : own.all()) {
      if (own[param].is_buffer) masters[param.index] = weights[param.index];
    }
    load_weights(carry_over(masters, own, table), model, recipe.seed);
  }
  const Weights exp_avg = carry_over(adam.exp_avg, own, table);
  const Weights exp_avg_sq = carry_over(adam.exp_avg_sq, own, table);
  const TensorShardLoader loader(model.params());
  for (const Param param : table.all()) {
    if (table[param].is_buffer) continue;
    loader(exp_avg[param.index], param, Role::kExpAvg);
    loader(exp_avg_sq[param.index], param, Role::kExpAvgSq);
  }
  state.updates = adam.steps.value_or(state.updates);
  state.loss_scale = recipe.loss_scale.dynamic && adam.loss_scale
                         ? *adam.loss_scale
                         : LossScale::first(recipe.loss_scale);
}

}  // namespace megalith
