// A RunConfig with every default resolved, in the units that training uses.
#pragma once

#include "config/run_config.h"
#include "optim/loss_scale.h"

namespace megalith {

// How GRPO samples its completions.
struct RolloutRecipe {
  int64_t group = 0;  // Completions of one prompt.
  int64_t max_tokens = 0, batch = 0;
  Sampling sampling;
};

struct Recipe {
  Layout layout;
  DType type = DType::kF32;
  std::optional<Fp8Settings> fp8;
  int64_t sequence_length = 0, micro_batch = 0;
  BatchRamp batch;
  int64_t iterations = 0, samples = 0;
  int64_t recomputed_blocks = 0;
  uint32_t seed = 0;
  std::optional<float> dpo_beta;          // Set if the objective is DPO.
  std::optional<RolloutRecipe> rollouts;  // Set if it is GRPO.
  double init_std = 0, output_init_std = 0;
  DropoutProbabilities dropout;
  AdamSettings adam;
  LrSchedule lr;
  std::optional<LrSchedule> decoupled_lr;  // Of the embedding and the head.
  float z_loss = 0;
  std::optional<RouterLosses> router_losses;  // Set if experts learn to predict tokens.
  std::optional<DmcRecipe> dmc;
  WeightDecaySchedule weight_decay;
  LossScalePolicy loss_scale;

  int64_t micro_batches() const { return batch.full / (micro_batch * layout.data); }
  // Delayed scaling measures its tensors in the first step, so its later steps differ.
  int kinds_of_step() const { return fp8 && fp8->recipe == Fp8Recipe::kDelayed ? 2 : 1; }
  std::string precision() const {  // For the log.
    return fmt::format("{}{}", name_of(type), fp8 ? " and " + describe(*fp8) : "");
  }
};

// `given` or the default; refuses one that is longer than the model's context.
int64_t sequence_length_for(const ModelSpec& spec, std::optional<int64_t> given);
int64_t usual_micro_batch(int64_t sequence_length);

// Only the batches, the length and the learning rate of a checkpoint's flags, on one rank.
Recipe stored_recipe(RunConfig stored);

// Refuses flags that contradict each other, and writes the chosen defaults into `config`. Flags
// that have no effect go to `config.without_effect`. `loaded` is the dropout of the model that the
// run starts from, if any.
Recipe make_recipe(RunConfig& config, const ModelSpec& spec, const DropoutProbabilities* loaded,
                   int ranks = 1);

}  // namespace megalith
