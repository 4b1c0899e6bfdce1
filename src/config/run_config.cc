#include "config/run_config.h"

#include "base/strings.h"
#include "config/dialects/known.h"
#include "config/job_file.h"

namespace megalith {
namespace {

std::map<std::string, std::string> submission_of(const Values& values) {
  std::map<std::string, std::string> submission;
  for (const std::string& value : values) {
    const std::string key = value.substr(0, value.find('='));
    if (!std::set<std::string>{"org", "platform", "division", "status"}.contains(key) ||
        value.size() <= key.size() + 1) {
      refuse("--mlperf-submission {} is not org=, platform=, division= or status= with a value",
             value);
    }
    submission[key] = value.substr(key.size() + 1);
  }
  return submission;
}

void add_output_flags(FlagTable& table, RunConfig& c) {
  table.begin_group("Checkpoints");
  table.unstored.add("--load", "MODEL", c.load,
                     "Resume a run, or start from a Hugging Face folder or name");
  table.unstored.add("--finetune", c.finetune, "Take only the weights from --load");
  table.unstored.add("--pretrained-checkpoint", "MODEL", c.pretrained,
                     "Start from these weights while --load holds nothing");
  table.unstored.add(
      "--model-config", "CONFIG", c.model_config,
      "Start from random weights, in the shape of a config.json or of a model's folder or name");
  table.unstored.add_custom("--exit-on-missing-checkpoint", Flag::Arity::kSwitch, "",
                            "Never take an empty --load for a first start", [](const Values&) {});
  table.unstored.add("--allow-data-change", c.allow_data_change,
                     "Resume though the data or the tokenizer is not the run's");
  table.unstored.add("--no-load-optim", c.skip_loading_optimizer,
                     "Resume with Adam's moments afresh");
  table.unstored.add("--no-save-optim", c.skip_saving_optimizer, "Save the weights alone");
  table.unstored.add("--save", "DIR", c.save,
                     "Write DIR/iter_NNNNNNN at each interval and at the end (default a new "
                     "megalith-train-N)");
  table.unstored.add("--no-save", c.no_save, "Without --save, keep no checkpoint");
  table.unstored
      .add("--no-async-save", c.blocks_to_save,
           "Stop training for each save, and keep no copy of it in memory")
      .topic = "--async-save";
  table.unstored.add_custom("--async-save", Flag::Arity::kSwitch, "",
                            "Save in the background (the default)",
                            [&c](const Values&) { c.blocks_to_save = false; });
  table.unstored.add("--exit-interval", c.exit_interval, kPositive,
                     "Save and stop at a multiple of this step");
  table.unstored.add("--exit-duration-in-mins", c.exit_minutes, kAny,
                     "Save and stop this long after the start of the process");
  table.unstored.add("--metrics-file", "FILE", c.metrics_file, "A line of JSON for every step");
  table.unstored.add("--tensorboard-dir", "DIR", c.tensorboard_folder,
                     "TensorBoard events for every step");
  table.unstored.add_custom(
      "--profile", Flag::Arity::kOptional, "FILE",
      "Time each operation of a few steps: a table, and a timeline for Perfetto",
      [&c](const Values& values) { c.profile.file = values.empty() ? "" : values[0]; });
  table.unstored.add("--profile-step-start", c.profile.start, kCount,
                     "After this step (default this start's first)");
  table.unstored.add("--profile-step-end", c.profile.end, kCount,
                     "Up to this one (default three steps on)");
  table.unstored.add("--mlperf-log", "FILE", c.mlperf_log,
                     "The events of MLPerf's Llama 2 LoRA benchmark");
  table.unstored.add_custom(
      "--mlperf-submission", Flag::Arity::kList, "KEY=VALUE",
      "That log's org, platform, division and status",
      [&c](const Values& values) { c.mlperf_submission = submission_of(values); });

  table.begin_group("Intervals");
  table.stored.add("--save-interval", c.save_interval, kPositive, "Steps between checkpoints")
      .alias("--persistent-save-interval");
  table.stored.add_custom(
      "--save-iters", Flag::Arity::kList, "N", "Also save at these steps",
      [&c](const Values& values) {
        for (const std::string& value : values)
          c.save_iterations.insert(integer_value("--save-iters", value, kCount));
      });
  table.stored.add_custom(
      "--phase-transition-iterations", Flag::Arity::kOne, "N,N",
      "Save and stop at these steps, to go on with another blend", [&c](const Values& values) {
        for (const std::string& value : split(values[0], ','))
          c.phase_transitions.insert(integer_value("--phase-transition-iterations",
                                                   std::string(trimmed(value)), kPositive));
      });
  table.stored.add("--keep-last", c.keep_last, kPositive, "Delete all but this many checkpoints");
  table.stored.add("--keep-best", c.keep_best,
                   "Keep the checkpoint with the lowest validation loss, as DIR/best");
  table.stored.add("--target-validation-loss", c.target_loss, {.least = -kAny.most},
                   "Save and stop on reaching this");
  table.stored.add("--start-eval-at-iter", c.first_evaluation, kCount,
                   "No validation before this step");
  table.stored.add("--log-interval", c.log_interval, kPositive,
                   "Steps between log lines (default every 10 s)");
  table.stored.add("--eval-interval", c.eval_interval, kPositive, "Steps between validations");
  table.stored.add("--eval-iters", c.eval_iterations, {.least = -kCount.most, .most = kCount.most},
                   "Global batches in one; 0 or less is none (default one pass over the data, up "
                   "to 100; all examples)");
}

void add_dialect_flags(FlagTable& table, RunConfig& c) {
  using enum Flag::Arity;
  const auto read_by_resolve = [](const Values&) {};
  table.begin_group("Config files");
  add_job_file_flag(table);
  table.takes_configs = "--neox-config";
  table.unstored.add_custom(table.takes_configs, kList, "FILE",
                            "GPT-NeoX's YAML files. They need no flag before them",
                            read_by_resolve);
  table.unstored
      .add_custom("--conf_dir", kOne, "DIR", "The folder that those are in", read_by_resolve)
      .alias("-d")
      .alias("--conf-dir");
  table.unstored.add_custom("--deepspeed_config", kOne, "FILE", "DeepSpeed's JSON", read_by_resolve)
      .alias("--deepspeed-config");
  table.unstored.add_custom(
      "--deepspeed", kSwitch, "",
      "Megatron-DeepSpeed's rules: the JSON's loss scale, clipping and ZeRO win", read_by_resolve);
  table.unstored.add("--print-config", c.print_config,
                     "Show each value and where it came from, and stop");
  table.unstored.add("--yaml", c.prints_yaml, "Print that as a job file");
}

}  // namespace

void list_unused_flags(const Settings& given, RunConfig& c, bool loads_weights) {
  const auto unused = [&](std::string_view why, const Values& flags) {
    for (const std::string& flag : flags) {
      if (given.contains(flag)) c.without_effect.push_back(fmt::format("{} ({})", flag, why));
    }
  };
  for (const auto& [name, values] : given) {
    if (is_ignored_flag(name) && !is_expert_flag(name))
      c.without_effect.push_back(spelt(name, values));
  }
  if (!c.precision.fp16 || c.static_loss_scale) {
    unused(c.precision.fp16 ? "with --loss-scale" : "without --fp16",
           {"--initial-loss-scale", "--min-loss-scale", "--loss-scale-window", "--hysteresis",
            "--loss-scale-rule"});
  }
  const bool fp8 = c.fp8.gradient_type.has_value();
  const char* no_fp8 = "without --fp8-format";
  if (!fp8)
    unused(no_fp8,
           {"--fp8-recipe", "--no-fp8-wgrad", "--first-last-layers-bf16", "--fp8-param-gather"});
  if (given.count("--fp8-format") + given.count("--fp8-hybrid") + given.count("--fp8-e4m3") > 1)
    refuse("--fp8-format, --fp8-hybrid and --fp8-e4m3 exclude each other; keep one");
  if (fp8 && c.lora.rank.value_or(0) > 0)
    unused("with LoRA, whose base is frozen", {"--no-fp8-wgrad", "--fp8-param-gather"});
  if (!fp8 || c.fp8.settings.recipe != Fp8Recipe::kDelayed) {
    unused(fp8 ? "without delayed scaling" : no_fp8,
           {"--fp8-margin", "--fp8-amax-history-len", "--fp8-amax-compute-algo"});
  }
  if (!fp8 || !c.fp8.ends_in_bf16) {
    unused(fp8 ? "without --first-last-layers-bf16" : no_fp8,
           {"--num-layers-at-start-in-bf16", "--num-layers-at-end-in-bf16"});
  }
  if (!c.decoupled_lr) unused("without --decoupled-lr", {"--decoupled-min-lr"});
  if (c.decay) unused("without WSD", {"--lr-wsd-decay-style"});
  if (c.start_weight_decay) unused("with --start-weight-decay", {"--weight-decay"});
  if (!c.recompute) unused("without full recomputation", {"--recompute-method"});
  if (!c.save.empty()) unused("with --save", {"--no-save"});
  if (!keeps_its_weights(c))
    unused("without --save",
           {"--save-interval", "--save-iters", "--keep-last", "--keep-best", "--no-save-optim"});
  if (!c.data.examples.has_preferences()) unused("without --objective dpo", {"--dpo-beta"});
  if (!c.data.examples.has_prompts()) {
    if (given.contains("--reward"))
      refuse("only GRPO takes a --reward; add --objective grpo, or leave the flag out");
    if (c.target_loss.value_or(0) < 0)
      refuse("only GRPO's loss can be below 0; raise --target-validation-loss");
    unused("without --objective grpo",
           {"--reward-weights", "--reward-timeout", "--num-generations", "--max-completion-length",
            "--temperature", "--top-k", "--top-p", "--sampling-batch-size", "--log-completions"});
  }
  if (!c.print_config) unused("without --print-config", {"--yaml"});
  if (!c.dry_run) unused("without --dry-run", {"--show-examples"});
  if (c.mlperf_log.empty()) unused("without --mlperf-log", {"--mlperf-submission"});
  if (c.profile.file.empty())
    unused("without --profile FILE", {"--profile", "--profile-step-start", "--profile-step-end"});
  if (loads_weights)
    unused("with loaded weights",
           {"--init-method-std", "--init-method", "--output-layer-init-method"});
  if (!loads_weights) unused("with nothing to load", {"--no-load-optim", "--reschedule"});
  if (!loads_weights && c.yarn_factor)
    refuse("--yarn-factor lengthens a trained model's context; add --load MODEL");
  if (c.decay_length.tokens)
    unused("with --lr-decay-tokens", {"--lr-decay-iters", "--lr-decay-samples"});
  if (c.warmup.tokens)
    unused("with --lr-warmup-tokens", {"--lr-warmup-iters", "--lr-warmup-samples"});
}

void add_train_flags(FlagTable& table, RunConfig& config) {
  const auto earlier = std::ssize(table.flags());
  add_data_flags(table, config.data);
  table.stored.add("--held-out-data-path", "[WEIGHT] PATH", config.data.held_out_paths,
                   "The documents whose validation and test splits count (default --data-path, as "
                   "the run began)");
  table.unstored.add("--dry-run", config.dry_run,
                     "Read all the data, show it as the model will see it, and stop");
  table.unstored.add("--show-examples", config.examples_to_show, kCount, "How many it shows");
  add_tokenizer_flags(table, config.tokenizer);
  table.unstored.add(
      "--add-special-tokens", "TOKEN", config.special_tokens,
      "Add these to the tokenizer, and grow the embedding and the head to hold them");
  add_model_flags(table, config.model);
  table.unstored.add("--yarn-factor", config.yarn_factor, {1, 1e6},
                     "YaRN's scaling, for a loaded model whose context grows");
  table.begin_group("Objective");
  table.stored.add_choice<std::optional<ObjectiveKind>, ObjectiveKind>(
      "--objective", config.data.examples.objective,
      {{"sft", ObjectiveKind::kSft}, {"dpo", ObjectiveKind::kDpo}, {"grpo", ObjectiveKind::kGrpo}},
      "Learn the examples' answers, to prefer chosen answers to rejected ones, or to earn rewards "
      "(default sft)");
  table.stored.add("--dpo-beta", config.dpo_beta, {1e-6, 1e6},
                   "How closely DPO keeps to the model that it began from (default 0.1)");
  add_grpo_flags(table, config.grpo);
  add_lora_flags(table, config.lora);
  add_dmc_training_flags(table, config.dmc);
  add_recipe_flags(table, config);
  add_fp8_flags(table, config.fp8);
  add_layout_flags(table, config.layout);
  add_output_flags(table, config);
  add_node_flags(table, config.launch);
  add_rank_flags(table, config.launch);
  add_restart_flags(table, config.launch);
  add_common_flags(table, config.common);
  add_gpu_flags(table, config.common.gpu);
  add_dialect_flags(table, config);
  add_megatron_flags(table, config.without_effect);
  // Every flag must have been added through table.stored or table.unstored.
  MEGALITH_CHECK(std::all_of(table.flags().begin() + earlier, table.flags().end(),
                             [](const Flag& flag) { return flag.stored.has_value(); }));
}

RunConfig parse_run_config(const Settings& settings) {
  RunConfig config;
  FlagTable table;
  add_train_flags(table, config);
  table.apply(settings);
  if (config.eval_iterations.value_or(0) < 0) config.eval_iterations = 0;
  if (config.launch.fewest_nodes && !settings.contains("--max-restarts"))
    config.launch.max_restarts = 3;
  config.data.marks = choose_marks(config.data.marks, config.tokenizer.type);
  return config;
}

int ranks_asked_for(const RunConfig& config) {
  const LaunchConfig& launch = config.launch;
  return int(std::min<int64_t>(1 << 20, launch.ranks_per_node
                                            ? *launch.ranks_per_node * launch.nodes.value_or(1)
                                            : config.layout.tensor * config.layout.pipeline));
}

}  // namespace megalith
