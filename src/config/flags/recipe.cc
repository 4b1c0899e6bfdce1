// The flags that decide what a run computes. Checkpoints store them all.
#include "config/run_config.h"

namespace megalith {
namespace {

constexpr Range kBelowOne{.least = 0, .most = 0.99999};

void add_duration(FlagTable& table, const std::string& stem, Duration& duration, Range range,
                  const std::string& help) {
  table.stored.add(stem + "-iters", duration.iterations, range, help).topic = stem;
  table.stored.add(stem + "-samples", duration.samples, range, "The same, in samples").topic = stem;
}

void add_batch_flags(FlagTable& table, RunConfig& c) {
  table.begin_group("Batches and length");
  table.stored
      .add("--seq-length", c.sequence_length, kSize,
           "Tokens in a sample (default 256; a loaded model's context, up to 1024; from the "
           "examples)")
      .aliases = {"--encoder-seq-length"};
  table.stored.add("--micro-batch-size", c.micro_batch, kSize,
                   "Samples in a pass (default about 2048 tokens; on a GPU, given a global batch, "
                   "what suits its memory)");
  table.stored.add("--global-batch-size", c.global_batch, kSize,
                   "Samples in a step (default one pass on each data rank; about 16 examples)");
  table.stored.add("--rampup-batch-size", "START STEP SAMPLES", c.batch_ramp,
                   "Grow the global batch from START by STEP over SAMPLES; needs --train-samples");
  add_duration(table, "--train", c.length, kPositive, "Steps to train for (default 1000)");
  table.stored
      .add("--epochs", c.epochs, {.least = 1e-9, .most = 1e6},
           "The same, in passes over the data (default 1 for examples)")
      .topic = "--train";
  table.stored.add("--train-tokens", c.length.tokens, kPositive,
                   "Stop after this many, if that is sooner");
  table.stored.add("--seed", c.seed, {0, 0xFFFFFFFF},
                   "Seeds the weights, dropout and the samples' order");
}

void add_optimizer_flags(FlagTable& table, RunConfig& c) {
  using enum Decay;
  table.begin_group("Optimizer");
  table.stored.add("--lr", c.lr, kAny,
                   "Peak learning rate (default 6e-4; 2e-5 for loaded weights; 2e-4 with LoRA)");
  table.stored.add("--min-lr", c.min_lr, kAny, "Final learning rate");
  table.stored.add("--min-lr-ratio", c.min_lr_ratio, kFraction, "The same, as a share of --lr")
      .topic = "--min-lr";
  table.stored.add_choice<std::optional<Decay>, std::optional<Decay>>(
      "--lr-decay-style", c.decay,
      {{"linear", kLinear},
       {"cosine", kCosine},
       {"constant", kConstant},
       {"inverse-square-root", kInverseSquareRoot},
       {"exponential", kExponential},
       {"WSD", std::nullopt}},
      "(default linear)");
  table.stored.add_choice<LrFormula, LrFormula>(
      "--lr-formula", c.lr_formula,
      {{"megatron", LrFormula::kMegatron},
       {"neox", LrFormula::kNeox},
       {"neox-2.0", LrFormula::kOldNeox},
       {"deepspeed", LrFormula::kDeepSpeed},
       {"deepspeed-linear", LrFormula::kDeepSpeedLinear}},
      "Whose arithmetic the schedule follows (default megatron)");
  add_duration(table, "--lr-decay", c.decay_length, kPositive,
               "When the decay ends (default the run's end)");
  table.stored.add("--lr-decay-tokens", c.decay_length.tokens, kPositive, "In tokens, which wins")
      .topic = "--lr-decay";
  add_duration(table, "--lr-warmup", c.warmup, kCount, "Length of the warm-up (default 0)");
  table.stored.add("--lr-warmup-tokens", c.warmup.tokens, kCount, "In tokens, which wins").topic =
      "--lr-warmup";
  table.stored
      .add("--lr-warmup-fraction", c.warmup_fraction, kFraction,
           "The same, as a share of the decay")
      .topic = "--lr-warmup";
  table.stored.add("--lr-warmup-init", c.warmup_start, kAny, "Where the warm-up starts");
  table.stored
      .add("--lr-warmup-init-ratio", c.warmup_start_ratio, kFraction,
           "The same, as a share of --lr")
      .topic = "--lr-warmup-init";
  add_duration(table, "--lr-wsd-decay", c.final_decay_length, kPositive,
               "Length of WSD's final decay");
  table.stored.add_choice<Decay, Decay>("--lr-wsd-decay-style", c.final_decay,
                                        {{"exponential", kExponential},
                                         {"linear", kLinear},
                                         {"cosine", kCosine},
                                         {"minus_sqrt", kMinusSqrt}},
                                        "(default exponential)");
  table.unstored.add("--reschedule", c.reschedules,
                     "On a resume, begin a changed schedule at the present step and rate");
  table.stored.add("--decoupled-lr", c.decoupled_lr, kAny,
                   "The peak rate of the embedding and the head");
  table.stored.add("--decoupled-min-lr", c.decoupled_min_lr, kAny,
                   "Their final rate (default --min-lr)");
  table.stored.add("--z-loss", c.z_loss, kFraction,
                   "Weight of the squared log of the softmax's denominator, such as 1e-4");
  add_router_flags(table, c.router);
  table.stored.add("--weight-decay", c.weight_decay, kAny, "AdamW's decay of the weights");
  table.stored.add_choice<bool, bool>("--weight-decay-on", c.adam.decays_all,
                                      {{"matrices", false}, {"all", true}},
                                      "all includes gains and biases (default matrices)");
  table.stored.add_choice<Decay, Decay>(
      "--weight-decay-incr-style", c.weight_decay_style,
      {{"constant", kConstant}, {"linear", kLinear}, {"cosine", kCosine}},
      "How it moves between the next two (default constant)");
  table.stored.add("--start-weight-decay", c.start_weight_decay, kAny, "At the first step");
  table.stored.add("--end-weight-decay", c.end_weight_decay, kAny, "At the last");
  table.stored.add("--clip-grad", c.adam.max_norm, kAny, "Largest gradient norm; 0 is no limit");
  table.stored.add("--adam-beta1", c.adam.beta1, kBelowOne, "Decay of the gradient's mean");
  table.stored.add("--adam-beta2", c.adam.beta2, kBelowOne, "Decay of its square's mean");
  table.stored.add("--adam-eps", c.adam.epsilon, {.least = 1e-30}, "Added to the denominator");
  table.stored.add("--init-method-std", c.init_std, kAny, "Standard deviation of initial weights");
  const std::vector<std::pair<std::string, InitMethod>> methods{
      {"normal", InitMethod::kNormal},
      {"scaled_normal", InitMethod::kScaled},
      {"single_residual_scaled_normal", InitMethod::kSingleScaled},
      {"small_init", InitMethod::kSmall},
      {"wang_init", InitMethod::kWang}};
  table.stored.add_choice("--init-method", c.init_method, methods,
                          "GPT-NeoX's rule for it (default normal)");
  table.stored.add_choice("--output-layer-init-method", c.output_init_method, methods,
                          "For weights that write to the residual stream (default scaled_normal)");
  table.stored.add("--hidden-dropout", c.hidden_dropout, kBelowOne,
                   "(default 0.1, or a loaded model's)");
  table.stored.add("--attention-dropout", c.attention_dropout, kBelowOne,
                   "(default 0.1, or a loaded model's)");
}

void add_memory_flags(FlagTable& table, RunConfig& c) {
  constexpr Range kScale{.least = 0x1p-20, .most = 0x1p100};
  add_precision_flags(table, c.precision);
  table.stored.add("--loss-scale", c.static_loss_scale, kScale,
                   "A fixed loss scale (default dynamic in fp16)");
  table.stored.add("--initial-loss-scale", c.initial_loss_scale, kScale,
                   "Where the dynamic scale starts");
  table.stored.add("--min-loss-scale", c.min_loss_scale, kScale,
                   "An overflow at this scale stops the run");
  table.stored.add("--loss-scale-window", c.loss_scale_window, kPositive,
                   "Clean steps before it doubles");
  table.stored.add("--hysteresis", c.hysteresis, kPositive, "Overflows before it halves");
  table.stored.add_choice<ScaleRule, ScaleRule>(
      "--loss-scale-rule", c.scale_rule,
      {{"megatron", ScaleRule::kMegatron},
       {"consecutive", ScaleRule::kConsecutive},
       {"fused-adam", ScaleRule::kFusedAdam}},
      "Or one of DeepSpeed's: only overflows in a row count; or "
      "each one halves (default megatron)");

  table.begin_group("Recomputation");
  table.stored
      .add_choice<bool, bool>("--recompute-granularity", c.recompute,
                              {{"full", true}, {"selective", false}},
                              "full keeps only each block's input; selective is always on")
      .topic = "recompute";
  table.stored.add("--checkpoint-activations", c.recompute, "The same as full").topic = "recompute";
  table.stored.add_choice<bool, bool>(
      "--recompute-method", c.recompute_some, {{"uniform", false}, {"block", true}},
      "block recomputes a stage's first --recompute-num-layers only");
  table.stored.add("--recompute-num-layers", c.recompute_layers, kSize, "See --recompute-method");
}

}  // namespace

void add_recipe_flags(FlagTable& table, RunConfig& config) {
  add_batch_flags(table, config);
  add_optimizer_flags(table, config);
  add_memory_flags(table, config);
}

}  // namespace megalith
