#include "config/run_config.h"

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
  table.add("--seq-length", c.sequence_length, kSize,
            "Tokens in a sample (default 256; a loaded model's context, up to 1024)");
  table.add("--micro-batch-size", c.micro_batch, kSize,
            "Samples in a pass (default about 2048 tokens)");
  table.add("--global-batch-size", c.global_batch, kSize,
            "Samples in a step (default one pass on each data rank)");
  table.add("--rampup-batch-size", "START STEP SAMPLES", c.batch_ramp,
            "Grow the global batch from START by STEP over SAMPLES; needs --train-samples");
  add_duration(table, "--train", c.length, kPositive, "Steps to train for (default 1000)");
  table.add("--seed", c.seed, {0, 0xFFFFFFFF}, "Seeds the weights, dropout and the samples' order");
}

void add_optimizer_flags(FlagTable& table, RunConfig& c) {
  using enum Decay;
  table.begin_group("Optimizer");
  table.add("--lr", c.rate, kAny, "Peak learning rate (default 6e-4; 2e-5 for loaded weights)");
  table.add("--min-lr", c.least_rate, kAny, "Final learning rate");
  table.add_choice<std::optional<Decay>, std::optional<Decay>>(
      "--lr-decay-style", c.decay,
      {{"linear", kLinear},
       {"cosine", kCosine},
       {"constant", kConstant},
       {"inverse-square-root", kInverseSquareRoot},
       {"WSD", std::nullopt}},
      "(default linear)");
  add_duration(table, "--lr-decay", c.decay_length, kPositive,
               "When the decay ends (default the run's end)");
  add_duration(table, "--lr-warmup", c.warmup, kCount, "Length of the warm-up (default 0)");
  table
      .add("--lr-warmup-fraction", c.warmup_fraction, kFraction,
           "The same, as a share of the decay")
      .topic = "--lr-warmup";
  table.add("--lr-warmup-init", c.warmup_start, kAny, "Where the warm-up starts");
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

void add_output_flags(FlagTable& table, RunConfig& c) {
  table.begin_group("Checkpoints");
  table.add("--load", "MODEL", c.load, "Resume a run, or start from a Hugging Face folder or name");
  table.add("--finetune", c.finetune, "Take only the weights from --load");
  table.add("--save", "DIR", c.save, "Write DIR/iter_NNNNNNN at each interval and at the end");
  table.add("--exit-interval", c.exit_interval, kPositive,
            "Save and stop at a multiple of this step");
  table.add("--metrics-file", "FILE", c.metrics_file, "A line of JSON for every step");
  table.add("--tensorboard-dir", "DIR", c.tensorboard_folder, "TensorBoard events for every step");

  table.begin_group("Intervals");
  table.add("--save-interval", c.save_interval, kPositive, "Steps between checkpoints");
  table.add("--keep-last", c.keep_last, kPositive, "Delete all but this many checkpoints");
  table.add("--log-interval", c.log_interval, kPositive,
            "Steps between log lines (default every 10 s)");
  table.add("--eval-interval", c.eval_interval, kPositive, "Steps between validations");
  table.add("--eval-iters", c.eval_iterations, kCount,
            "Global batches in one (default one pass over the data, up to 100)");
}

// Megatron switches for what is always done here, or is not ours to choose.
void add_inert_flags(FlagTable& table, RunConfig& c) {
  table.begin_group("");
  const auto inert = [&](const std::string& name, Flag::Arity arity) {
    table.add_custom(name, arity, "N", "",
                     [&c, name](const Values&) { c.without_effect.push_back(name); });
  };
  for (const char* name :
       {"--use-flash-attn", "--recompute-activations", "--no-masked-softmax-fusion",
        "--no-bias-dropout-fusion", "--no-gradient-accumulation-fusion",
        "--attention-softmax-in-fp32", "--accumulate-allreduce-grads-in-fp32"}) {
    inert(name, Flag::Arity::kSwitch);
  }
  inert("--make-vocab-size-divisible-by", Flag::Arity::kOne);
  inert("--num-workers", Flag::Arity::kOne);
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
           {"--initial-loss-scale", "--min-loss-scale", "--loss-scale-window", "--hysteresis"});
  }
  if (c.decay) unused("without WSD", {"--lr-wsd-decay-style"});
  if (c.start_weight_decay) unused("with --start-weight-decay", {"--weight-decay"});
  if (!c.recompute) unused("without full recomputation", {"--recompute-method"});
  if (c.save.empty()) unused("without --save", {"--save-interval", "--keep-last"});
  if (loads_weights) unused("with loaded weights", {"--init-method-std"});
}

void add_train_flags(FlagTable& table, RunConfig& config) {
  add_data_flags(table, config.data);
  add_tokenizer_flags(table, config.tokenizer);
  add_model_flags(table, config.model);
  add_batch_flags(table, config);
  add_optimizer_flags(table, config);
  add_memory_flags(table, config);
  add_layout_flags(table, config.layout);
  add_output_flags(table, config);
  add_launch_flags(table, config.launch);
  add_common_flags(table, config.common);
  add_gpu_flags(table, config.common.gpu);
  add_inert_flags(table, config);
}

}  // namespace megalith
