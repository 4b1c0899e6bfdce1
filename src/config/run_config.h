// All the settings of `train`. An empty optional means that the flag was not given.
#pragma once

#include <set>

#include "config/flags/common.h"
#include "config/flags/dmc.h"
#include "config/flags/fp8.h"
#include "config/flags/grpo.h"
#include "config/flags/launch.h"
#include "config/flags/layout.h"
#include "config/flags/lora.h"
#include "config/flags/model.h"
#include "optim/adamw.h"
#include "optim/loss_scale.h"
#include "optim/schedules.h"

namespace megalith {

// A length, which Megatron accepts in any of these units.
struct Duration {
  std::optional<int64_t> iterations, samples, tokens;
};

// One pass over the training data. Job computes it for --epochs; no flag sets it.
struct Epoch {
  int64_t samples = 0;            // 0 in a plan that has no data.
  bool ends_with_a_step = false;  // The last batch is padded with empty rows.
};

enum class InitMethod { kNormal, kScaled, kSingleScaled, kSmall, kWang };

struct ProfileConfig {
  std::string file;
  std::optional<int64_t> start, end;  // In steps finished, as Megatron counts.
};

struct RunConfig {
  CommonConfig common;
  LaunchConfig launch;
  TokenizerConfig tokenizer;
  Values special_tokens;
  DataConfig data;
  ModelFlags model;
  std::optional<double> yarn_factor;
  LoraFlags lora;
  LayoutFlags layout;
  Precision precision;
  Fp8Flags fp8;

  std::optional<int64_t> sequence_length, micro_batch, global_batch;
  // The micro-batch size before a resume, which a new layout may lower.
  std::optional<int64_t> earlier_micro_batch;
  Values batch_ramp;
  Duration length;
  std::optional<double> epochs;
  Epoch epoch;
  int64_t seed = 1234;
  double init_std = 0.02;
  InitMethod init_method = InitMethod::kNormal, output_init_method = InitMethod::kScaled;
  std::optional<double> hidden_dropout, attention_dropout;

  AdamSettings adam;
  std::optional<double> lr, warmup_fraction;
  double min_lr = 0, warmup_start = 0;
  std::optional<double> min_lr_ratio, warmup_start_ratio;
  std::optional<double> decoupled_lr, decoupled_min_lr;
  bool reschedules = false;
  double z_loss = 0;
  RouterFlags router;
  LrFormula lr_formula = LrFormula::kMegatron;
  std::optional<Decay> decay = Decay::kLinear;  // Empty means warmup-stable-decay (WSD).
  Decay final_decay = Decay::kExponential;
  Duration warmup, decay_length, final_decay_length;
  double weight_decay = 0.01;
  std::optional<double> start_weight_decay, end_weight_decay;
  Decay weight_decay_style = Decay::kConstant;

  std::optional<double> static_loss_scale;
  double initial_loss_scale = 0x1p32, min_loss_scale = 1;
  int64_t loss_scale_window = 1000, hysteresis = 2;
  ScaleRule scale_rule = ScaleRule::kMegatron;

  bool recompute = false, recompute_some = false;
  std::optional<int64_t> recompute_layers;

  std::optional<double> dpo_beta;
  GrpoFlags grpo;
  DmcTrainingFlags dmc;

  std::string load, pretrained, model_config, save;
  bool finetune = false, skip_loading_optimizer = false, skip_saving_optimizer = false;
  bool allow_data_change = false, no_save = false, blocks_to_save = false;
  int64_t save_interval = 1000;
  std::optional<int64_t> keep_last, exit_interval;
  std::set<int64_t> save_iterations, phase_transitions;
  std::optional<double> exit_minutes;

  std::optional<int64_t> log_interval, eval_iterations;
  int64_t eval_interval = 1000;
  std::optional<int64_t> first_evaluation;
  std::optional<double> target_loss;
  bool keep_best = false;
  std::string metrics_file, tensorboard_folder, mlperf_log;
  std::map<std::string, std::string> mlperf_submission;
  ProfileConfig profile;

  bool print_config = false, prints_yaml = false, dry_run = false;
  int64_t examples_to_show = 5;
  Values without_effect;  // Flags that were given and change nothing here.
};

void add_train_flags(FlagTable& table, RunConfig& config);
void add_recipe_flags(FlagTable& table, RunConfig& config);  // A subset of add_train_flags().
RunConfig parse_run_config(const Settings& settings);

// The ranks that the launch flags ask for, or else those of one copy of the model.
int ranks_asked_for(const RunConfig& config);

// Whether a run writes checkpoints. With no --save it chooses a folder, unless its data is made up.
inline bool keeps_its_weights(const RunConfig& config) {
  return !config.save.empty() || !(config.no_save || config.data.mock);
}

// Adds to `config.without_effect` the given flags that other settings make redundant.
void list_unused_flags(const Settings& given, RunConfig& config, bool loads_weights);

// Adds to a checkpoint's flags the values that an earlier release implied for flags that it lacked.
Settings upgraded_settings(Settings stored);

// The flags of a resumed run: the given ones, and the checkpoint's for the rest. Logs which were
// inherited and which have changed.
Settings resumed_settings(const Settings& given, Settings stored);

// What a checkpoint keeps of a run's flags. Defaults are written out, so that a later release
// with other defaults still continues the same run.
Settings settings_to_store(const Settings& given, RunConfig resolved);

}  // namespace megalith
