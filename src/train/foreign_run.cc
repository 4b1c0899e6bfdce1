#include "train/foreign_run.h"

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

bool is_neox(const Checkpoint& source) { return source.format().starts_with("GPT-NeoX"); }

}  // namespace

Settings flags_to_confirm(const Checkpoint& source, const Resolution& given) {
  Settings stated = given.stated();
  if (!is_neox(source)) return stated;
  // The same YAML gave a gated MLP other sizes in earlier versions, so the tensors are believed.
  const ModelSpec& spec = source.config().spec;
  for (const std::string flag : {"--ffn-hidden-size", "--add-mlp-bias"}) {
    if (spec.gated() && given.origins.contains(flag)) stated.erase(flag);
  }
  if (spec.mlp_bias && stated.contains("--disable-bias-linear")) stated["--add-mlp-bias"];
  return stated;
}

RunState state_to_continue(const Checkpoint& source, const Recipe& recipe) {
  RunState state = source.foreign_state().value();
  // GPT-NeoX goes by steps, whatever DeepSpeed has counted for it.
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

void warn_of_changes(const Checkpoint& source, const Recipe& recipe) {
  const auto& stored = source.arguments();
  Values changes;
  for (const auto& [name, ours] : {std::pair("seed", double(recipe.seed)),
                                   {"seq_length", double(recipe.sequence_length)},
                                   {"global_batch_size", double(recipe.batch.full)},
                                   {"train_iters", double(recipe.iterations)},
                                   {"lr", recipe.rate.peak},
                                   {"min_lr", recipe.rate.least}}) {
    const auto theirs = stored.contains(name) ? parse_real(stored.at(name)) : std::nullopt;
    if (theirs && *theirs != ours)
      changes.push_back(fmt::format("{} {} in place of {}", name, ours, *theirs));
  }
  if (!changes.empty())
    warn("this run differs from the one that it resumes: it has {}", join(changes, ", "));
}

}  // namespace megalith
