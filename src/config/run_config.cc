#include "config/run_config.h"

#include "config/dialects/known.h"

namespace megalith {
namespace {

constexpr Range kCount{.least = 0, .most = 0x1p53};
constexpr Range kBelowOne{.least = 0, .most = 0.99999};
constexpr Range kAny;

void add_duration(FlagTable& table, const std::string& stem, Duration& duration, Range range,
                  const std::string& help) {
  table.add(stem + "-iters", duration.iterations, range, help).topic = stem;
  table.add(stem + "-samples", duration.samples, range, "The same, in samples").topic = stem;
}

void add_batch_flags(FlagTable& table, RunConfig& c) {
  table.begin_group("Batches and length");
  table
      .add("--seq-length", c.sequence_length, kSize,
           "Tokens in a sample (default 256; a loaded model's context, up to 1024; from the "
           "examples)")
      .alias("--encoder-seq-length");
  table.add("--micro-batch-size", c.micro_batch, kSize,
            "Samples in a pass (default about 2048 tokens)");
  table.add("--global-batch-size", c.global_batch, kSize,
            "Samples in a step (default one pass on each data rank; about 16 examples)");
  table.add("--rampup-batch-size", "START STEP SAMPLES", c.batch_ramp,
            "Grow the global batch from START by STEP over SAMPLES; needs --train-samples");
  add_duration(table, "--train", c.length, kPositive, "Steps to train for (default 1000)");
  table
      .add("--epochs", c.epochs, {.least = 1e-9, .most = 1e6},
           "The same, in passes over the data (default 1 for examples)")
      .topic = "--train";
  table.add("--train-tokens", c.length.tokens, kPositive,
            "Stop after this many, if that is sooner");
  table.add("--seed", c.seed, {0, 0xFFFFFFFF}, "Seeds the weights, dropout and the samples' order");
}

void add_optimizer_flags(FlagTable& table, RunConfig& c) {
  using enum Decay;
  table.begin_group("Optimizer");
  table.add("--lr", c.rate, kAny,
            "Peak learning rate (default 6e-4; 2e-5 for loaded weights; 2e-4 with LoRA)");
  table.add("--min-lr", c.least_rate, kAny, "Final learning rate");
  table.add("--min-lr-ratio", c.least_rate_ratio, kFraction, "The same, as a share of --lr").topic =
      "--min-lr";
  table.add_choice<std::optional<Decay>, std::optional<Decay>>(
      "--lr-decay-style", c.decay,
      {{"linear", kLinear},
       {"cosine", kCosine},
       {"constant", kConstant},
       {"inverse-square-root", kInverseSquareRoot},
       {"exponential", kExponential},
       {"WSD", std::nullopt}},
      "(default linear)");
  table.add_choice<RateFormula, RateFormula>(
      "--lr-formula", c.rate_formula,
      {{"megatron", RateFormula::kMegatron},
       {"neox", RateFormula::kNeox},
       {"neox-2.0", RateFormula::kOldNeox},
       {"deepspeed", RateFormula::kDeepSpeed},
       {"deepspeed-linear", RateFormula::kDeepSpeedLinear}},
      "Whose arithmetic the schedule follows (default megatron)");
  add_duration(table, "--lr-decay", c.decay_length, kPositive,
               "When the decay ends (default the run's end)");
  table.add("--lr-decay-tokens", c.decay_length.tokens, kPositive, "In tokens, which wins").topic =
      "--lr-decay";
  add_duration(table, "--lr-warmup", c.warmup, kCount, "Length of the warm-up (default 0)");
  table.add("--lr-warmup-tokens", c.warmup.tokens, kCount, "In tokens, which wins").topic =
      "--lr-warmup";
  table
      .add("--lr-warmup-fraction", c.warmup_fraction, kFraction,
           "The same, as a share of the decay")
      .topic = "--lr-warmup";
  table.add("--lr-warmup-init", c.warmup_start, kAny, "Where the warm-up starts");
  table
      .add("--lr-warmup-init-ratio", c.warmup_start_ratio, kFraction,
           "The same, as a share of --lr")
      .topic = "--lr-warmup-init";
  add_duration(table, "--lr-wsd-decay", c.final_decay_length, kPositive,
               "Length of WSD's final decay");
  table.add_choice<Decay, Decay>("--lr-wsd-decay-style", c.final_decay,
                                 {{"exponential", kExponential},
                                  {"linear", kLinear},
                                  {"cosine", kCosine},
                                  {"minus_sqrt", kMinusSqrt}},
                                 "(default exponential)");
  table.add("--weight-decay", c.weight_decay, kAny, "On matrices and embeddings");
  table.add_choice<Decay, Decay>(
      "--weight-decay-incr-style", c.weight_decay_style,
      {{"constant", kConstant}, {"linear", kLinear}, {"cosine", kCosine}},
      "How it moves between the next two (default constant)");
  table.add("--start-weight-decay", c.start_weight_decay, kAny, "At the first step");
  table.add("--end-weight-decay", c.end_weight_decay, kAny, "At the last");
  table.add("--clip-grad", c.adam.max_norm, kAny, "Largest gradient norm; 0 is no limit");
  table.add("--adam-beta1", c.adam.beta1, kBelowOne, "Decay of the gradient's mean");
  table.add("--adam-beta2", c.adam.beta2, kBelowOne, "Decay of its square's mean");
  table.add("--adam-eps", c.adam.epsilon, {.least = 1e-30}, "Added to the denominator");
  table.add("--init-method-std", c.init_deviation, kAny, "Deviation of initial weights");
  const std::vector<std::pair<std::string, InitMethod>> methods{
      {"normal", InitMethod::kNormal},
      {"scaled_normal", InitMethod::kScaled},
      {"single_residual_scaled_normal", InitMethod::kSingleScaled},
      {"small_init", InitMethod::kSmall},
      {"wang_init", InitMethod::kWang}};
  table.add_choice("--init-method", c.init_method, methods,
                   "GPT-NeoX's rule for it (default normal)");
  table.add_choice("--output-layer-init-method", c.output_init_method, methods,
                   "For weights that write to the residual stream (default scaled_normal)");
  table.add("--hidden-dropout", c.hidden_dropout, kBelowOne, "(default 0.1, or a loaded model's)");
  table.add("--attention-dropout", c.attention_dropout, kBelowOne,
            "(default 0.1, or a loaded model's)");
}

void add_memory_flags(FlagTable& table, RunConfig& c) {
  constexpr Range kScale{.least = 0x1p-20, .most = 0x1p100};
  add_precision_flags(table, c.precision);
  table.add("--loss-scale", c.static_loss_scale, kScale,
            "A fixed loss scale (default dynamic in fp16)");
  table.add("--initial-loss-scale", c.initial_loss_scale, kScale, "Where the dynamic scale starts");
  table.add("--min-loss-scale", c.least_loss_scale, kScale,
            "An overflow at this scale stops the run");
  table.add("--loss-scale-window", c.loss_scale_window, kPositive, "Clean steps before it doubles");
  table.add("--hysteresis", c.hysteresis, kPositive, "Overflows before it halves");
  table.add_choice<ScaleRule, ScaleRule>("--loss-scale-rule", c.scale_rule,
                                         {{"megatron", ScaleRule::kMegatron},
                                          {"consecutive", ScaleRule::kConsecutive},
                                          {"fused-adam", ScaleRule::kFusedAdam}},
                                         "Or one of DeepSpeed's: only overflows in a row count; or "
                                         "each one halves (default megatron)");

  table.begin_group("Recomputation");
  table
      .add_choice<bool, bool>("--recompute-granularity", c.recompute,
                              {{"full", true}, {"selective", false}},
                              "full keeps only each block's input; selective is always on")
      .topic = "recompute";
  table.add("--checkpoint-activations", c.recompute, "The same as full").topic = "recompute";
  table.add_choice<bool, bool>("--recompute-method", c.recompute_some,
                               {{"uniform", false}, {"block", true}},
                               "block recomputes a stage's first --recompute-num-layers only");
  table.add("--recompute-num-layers", c.recompute_layers, kSize, "See --recompute-method");
}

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
  table.add("--load", "MODEL", c.load, "Resume a run, or start from a Hugging Face folder or name");
  table.add("--finetune", c.finetune, "Take only the weights from --load");
  table.add("--pretrained-checkpoint", "MODEL", c.pretrained,
            "Start from these weights while --load holds nothing");
  table.add_custom("--exit-on-missing-checkpoint", Flag::Arity::kSwitch, "",
                   "Never take an empty --load for a first start", [](const Values&) {});
  table.add("--no-load-optim", c.skip_loading_optimizer, "Resume with Adam's moments afresh");
  table.add("--no-save-optim", c.skip_saving_optimizer, "Save the weights alone");
  table.add("--save", "DIR", c.save, "Write DIR/iter_NNNNNNN at each interval and at the end");
  table.add("--exit-interval", c.exit_interval, kPositive,
            "Save and stop at a multiple of this step");
  table.add("--exit-duration-in-mins", c.exit_minutes, kAny,
            "Save and stop after training this long");
  table.add("--metrics-file", "FILE", c.metrics_file, "A line of JSON for every step");
  table.add("--tensorboard-dir", "DIR", c.tensorboard_folder, "TensorBoard events for every step");
  table.add_custom(
      "--profile", Flag::Arity::kOptional, "FILE",
      "Time each operation of a few steps: a table, and a timeline for Perfetto",
      [&c](const Values& values) { c.profile.file = values.empty() ? "" : values[0]; });
  table.add("--profile-step-start", c.profile.start, kCount,
            "After this step (default this start's first)");
  table.add("--profile-step-end", c.profile.end, kCount, "Up to this one (default three steps on)");
  table.add("--mlperf-log", "FILE", c.mlperf_log, "The events of MLPerf's Llama 2 LoRA benchmark");
  table.add_custom("--mlperf-submission", Flag::Arity::kList, "KEY=VALUE",
                   "That log's org, platform, division and status",
                   [&c](const Values& values) { c.mlperf_submission = submission_of(values); });

  table.begin_group("Intervals");
  table.add("--save-interval", c.save_interval, kPositive, "Steps between checkpoints")
      .alias("--persistent-save-interval");
  table.add_custom("--save-iters", Flag::Arity::kList, "N", "Also save at these steps",
                   [&c](const Values& values) {
                     for (const std::string& value : values)
                       c.save_iterations.insert(integer_value("--save-iters", value, kCount));
                   });
  table.add("--keep-last", c.keep_last, kPositive, "Delete all but this many checkpoints");
  table.add("--keep-best", c.keep_best,
            "Keep the checkpoint with the lowest validation loss, as DIR/best");
  table.add("--target-validation-loss", c.target_loss, kAny, "Save and stop on reaching this");
  table.add("--start-eval-at-iter", c.first_evaluation, kCount, "No validation before this step");
  table.add("--log-interval", c.log_interval, kPositive,
            "Steps between log lines (default every 10 s)");
  table.add("--eval-interval", c.eval_interval, kPositive, "Steps between validations");
  table.add("--eval-iters", c.eval_iterations, kCount,
            "Global batches in one (default one pass over the data, up to 100; all examples)");
}

void add_dialect_flags(FlagTable& table, RunConfig& c) {
  using enum Flag::Arity;
  const auto read_by_resolve = [](const Values&) {};
  table.begin_group("Config files");
  table.takes_configs = "--neox-config";
  table.add_custom(table.takes_configs, kList, "FILE",
                   "GPT-NeoX's YAML files. They need no flag before them", read_by_resolve);
  table.add_custom("--conf_dir", kOne, "DIR", "The folder that those are in", read_by_resolve)
      .alias("-d")
      .alias("--conf-dir");
  table.add_custom("--deepspeed_config", kOne, "FILE", "DeepSpeed's JSON", read_by_resolve)
      .alias("--deepspeed-config");
  table.add_custom("--deepspeed", kSwitch, "",
                   "Megatron-DeepSpeed's rules: the JSON decides loss scale, clipping and ZeRO",
                   read_by_resolve);
  table.add("--print-config", c.print_config, "Show each value and where it came from, and stop");
}

}  // namespace

void list_unused_flags(const Settings& given, RunConfig& c, bool loads_weights) {
  const auto unused = [&](std::string_view why, const Values& flags) {
    for (const std::string& flag : flags) {
      if (given.contains(flag)) c.without_effect.push_back(fmt::format("{} ({})", flag, why));
    }
  };
  if (!c.precision.fp16 || c.static_loss_scale) {
    unused(c.precision.fp16 ? "with --loss-scale" : "without --fp16",
           {"--initial-loss-scale", "--min-loss-scale", "--loss-scale-window", "--hysteresis",
            "--loss-scale-rule"});
  }
  if (c.decay) unused("without WSD", {"--lr-wsd-decay-style"});
  if (c.start_weight_decay) unused("with --start-weight-decay", {"--weight-decay"});
  if (!c.recompute) unused("without full recomputation", {"--recompute-method"});
  if (c.save.empty())
    unused("without --save",
           {"--save-interval", "--save-iters", "--keep-last", "--keep-best", "--no-save-optim"});
  if (c.mlperf_log.empty()) unused("without --mlperf-log", {"--mlperf-submission"});
  if (c.profile.file.empty())
    unused("without --profile FILE", {"--profile", "--profile-step-start", "--profile-step-end"});
  if (loads_weights)
    unused("with loaded weights",
           {"--init-method-std", "--init-method", "--output-layer-init-method"});
  if (!loads_weights) unused("with nothing to load", {"--no-load-optim"});
  if (c.decay_length.tokens)
    unused("with --lr-decay-tokens", {"--lr-decay-iters", "--lr-decay-samples"});
  if (c.warmup.tokens)
    unused("with --lr-warmup-tokens", {"--lr-warmup-iters", "--lr-warmup-samples"});
}

void add_train_flags(FlagTable& table, RunConfig& config) {
  add_data_flags(table, config.data);
  add_tokenizer_flags(table, config.tokenizer);
  table.add("--add-special-tokens", "TOKEN", config.special_tokens,
            "Add these to the tokenizer, and grow the embedding and the head to hold them");
  add_model_flags(table, config.model);
  add_lora_flags(table, config.lora);
  add_batch_flags(table, config);
  add_optimizer_flags(table, config);
  add_memory_flags(table, config);
  add_layout_flags(table, config.layout);
  add_output_flags(table, config);
  add_node_flags(table, config.launch);
  add_rank_flags(table, config.launch);
  add_restart_flags(table, config.launch);
  add_common_flags(table, config.common);
  add_gpu_flags(table, config.common.gpu);
  add_dialect_flags(table, config);
  add_megatron_flags(table, config.without_effect);
}

RunConfig parse_run_config(const Settings& settings) {
  RunConfig config;
  FlagTable table;
  add_train_flags(table, config);
  table.apply(settings);
  return config;
}

int ranks_asked_for(const RunConfig& config) {
  const LaunchConfig& launch = config.launch;
  return int(std::min<int64_t>(1 << 20, launch.ranks_per_node
                                            ? *launch.ranks_per_node * launch.nodes.value_or(1)
                                            : config.layout.tensor * config.layout.pipeline));
}

}  // namespace megalith
