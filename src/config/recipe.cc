#include "config/recipe.h"

#include <numeric>

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

constexpr int64_t kUsualSteps = 1000;

std::optional<double> in_samples(const Duration& duration, std::string_view stem,
                                 const Recipe& recipe) {
  const int64_t batch = recipe.batch.full;
  if (duration.tokens) return double(*duration.tokens) / double(recipe.sequence_length);
  if (duration.iterations && duration.samples) {
    refuse("{0}-iters and {0}-samples both set one length; keep one", stem);
  }
  if (duration.iterations) return double(*duration.iterations) * double(batch);
  return duration.samples;
}

// Pretraining stops at the last full batch, as in GPT-NeoX. Fine-tuning sees every example.
std::optional<int64_t> steps_for_epochs(const RunConfig& c, int64_t batch) {
  if (c.length.iterations || c.length.samples) {
    refuse("--epochs and --train-{} both set the length; keep one",
           c.length.iterations ? "iters" : "samples");
  }
  constexpr double kRounding = 1e-9;
  if (c.epoch.samples == 0) return std::nullopt;
  const double steps =
      c.epoch.ends_with_a_step
          ? std::ceil(*c.epochs * double(ceil_div(c.epoch.samples, batch)) - kRounding)
          : std::floor(*c.epochs * double(c.epoch.samples) / double(batch) + kRounding);
  return int64_t(std::clamp(steps, 1.0, 0x1p53));
}

void choose_batches(RunConfig& c, Recipe& recipe) {
  BatchRamp& batch = recipe.batch;
  if (!c.batch_ramp.empty()) {
    const auto number = [&](int i) {
      return integer_value("--rampup-batch-size", c.batch_ramp[i], kPositive);
    };
    if (c.batch_ramp.size() != 3 || !c.global_batch || !c.length.samples) {
      refuse(
          "--rampup-batch-size takes START STEP SAMPLES, and needs --global-batch-size and "
          "--train-samples; give all of them");
    }
    batch = {*c.global_batch, number(0), number(1), number(2)};
    if (batch.start > batch.full || (batch.full - batch.start) % batch.increment != 0) {
      refuse(
          "--rampup-batch-size cannot reach --global-batch-size {} from {} in steps of {}; change "
          "one of the three",
          batch.full, batch.start, batch.increment);
    }
  }
  // Every batch of the run is a multiple of this.
  const int64_t unit = std::gcd(c.global_batch.value_or(0), std::gcd(batch.start, batch.increment));
  const int64_t data = recipe.layout.data;
  const char* ramp = batch.increment ? " and every step of its ramp" : "";
  if (unit % data != 0) {
    refuse_layout(fmt::format(
        "{} data ranks cannot share --global-batch-size {}{} equally; use a multiple of {}, such "
        "as {}",
        data, *c.global_batch, ramp, data,
        round_up(*c.global_batch, data * c.micro_batch.value_or(1))));
  }
  if (!c.micro_batch) {
    c.micro_batch = c.earlier_micro_batch.value_or(usual_micro_batch(recipe.sequence_length));
    while (unit / data % *c.micro_batch != 0) --*c.micro_batch;
  }
  if (unit / data % *c.micro_batch != 0) {
    refuse_layout(fmt::format(
        "--micro-batch-size {}{} does not divide --global-batch-size {}{}; use a divisor of {}",
        *c.micro_batch, data > 1 ? fmt::format(" on each of {} data ranks", data) : "",
        *c.global_batch, ramp, unit / data));
  }
  recipe.micro_batch = *c.micro_batch;
  c.global_batch = batch.full = c.global_batch.value_or(recipe.micro_batch * data);
  if (double(batch.full) * double(recipe.sequence_length) >= 0x1p31) {
    refuse(
        "--global-batch-size {} at --seq-length {} is over 2^31 tokens a step; it counts samples, "
        "not tokens",
        batch.full, recipe.sequence_length);
  }

  const int64_t token_limit =
      c.length.tokens ? round_up(ceil_div(*c.length.tokens, recipe.sequence_length), batch.full)
                      : 0;
  if (!c.length.iterations && !c.length.samples && !c.length.tokens && !c.epochs)
    c.length.iterations = kUsualSteps;
  const std::optional<int64_t> steps =
      c.epochs ? steps_for_epochs(c, batch.full).value_or(kUsualSteps) : c.length.iterations;
  const double samples =
      in_samples({steps, c.length.samples}, "--train", recipe).value_or(token_limit);
  if (samples * double(recipe.sequence_length) > 0x1p53) {
    refuse("a run of {:.3g} samples is too long to count; lower --train-iters or --train-samples",
           samples);
  }
  recipe.samples = int64_t(samples);
  // A limit in tokens stops the run, and leaves its order and schedule as they were.
  recipe.iterations =
      batch.steps_for(c.length.tokens ? std::min(recipe.samples, token_limit) : recipe.samples);
  if (recipe.iterations == 0) {
    refuse("--train-samples {} is less than one batch of {}; raise it", recipe.samples,
           batch.at(0));
  }
}

LrSchedule rate_schedule(const RunConfig& c, const Recipe& recipe) {
  const double peak = c.lr.value();
  LrSchedule lr{.peak = peak,
                .min_lr = c.min_lr_ratio ? *c.min_lr_ratio * peak : c.min_lr,
                .start = c.warmup_start_ratio ? *c.warmup_start_ratio * peak : c.warmup_start,
                .formula = c.lr_formula,
                .step = double(recipe.batch.full)};
  const bool neox = lr.formula == LrFormula::kNeox || lr.formula == LrFormula::kOldNeox;
  if (lr.formula != LrFormula::kMegatron &&
      (!c.decay || c.decay == Decay::kInverseSquareRoot || recipe.batch.increment)) {
    refuse(
        "only Megatron's schedule has WSD, inverse-square-root and a batch ramp; add --lr-formula "
        "megatron");
  }
  if (c.decay == Decay::kExponential && !neox)
    refuse("--lr-decay-style exponential is GPT-NeoX's; add --lr-formula neox");
  lr.end = in_samples(c.decay_length, "--lr-decay", recipe).value_or(recipe.samples);
  const auto warmup = in_samples(c.warmup, "--lr-warmup", recipe);
  if (warmup > 0 && c.warmup_fraction) {
    refuse("--lr-warmup-fraction and --lr-warmup-iters or -samples both set the warm-up; keep one");
  }
  lr.warmup = c.warmup_fraction ? *c.warmup_fraction * lr.end : warmup.value_or(0);
  if (lr.min_lr > lr.peak) refuse("--min-lr {} is above --lr {}; lower it", lr.min_lr, lr.peak);

  const auto final_decay = in_samples(c.final_decay_length, "--lr-wsd-decay", recipe);
  if (c.decay.has_value() == final_decay.has_value()) {
    refuse(
        "--lr-decay-style WSD and --lr-wsd-decay-iters (or -samples) go together; give both or "
        "neither");
  }
  lr.decay = c.decay.value_or(c.final_decay);
  if (c.dmc.retrofit)
    lr.stable_until = std::max(lr.warmup, double(recipe.dmc.value().ramp_end) * lr.step);
  if (final_decay) lr.stable_until = lr.end - *final_decay;
  return lr;
}

std::optional<LrSchedule> decoupled_schedule(const RunConfig& c, LrSchedule lr) {
  if (!c.decoupled_lr) return std::nullopt;
  lr.peak = *c.decoupled_lr;
  lr.min_lr = c.decoupled_min_lr.value_or(lr.min_lr);
  if (lr.min_lr > lr.peak)
    refuse("--decoupled-lr {} is below its final rate of {}; lower --decoupled-min-lr", lr.peak,
           lr.min_lr);
  return lr;
}

WeightDecaySchedule weight_decay_schedule(const RunConfig& c, const Recipe& recipe) {
  const bool moves = c.weight_decay_style != Decay::kConstant;
  if (moves != c.start_weight_decay.has_value() || moves != c.end_weight_decay.has_value()) {
    refuse(
        "--weight-decay-incr-style, --start-weight-decay and --end-weight-decay go together; give "
        "all three, or --weight-decay alone");
  }
  return {c.start_weight_decay.value_or(c.weight_decay),
          c.end_weight_decay.value_or(c.weight_decay), double(recipe.samples),
          c.weight_decay_style};
}

LossScalePolicy loss_scale_policy(RunConfig& c, DType type) {
  if (type != DType::kF16) {
    if (c.static_loss_scale) c.without_effect.emplace_back("--loss-scale (without --fp16)");
    return {};
  }
  if (c.static_loss_scale) return {.initial = *c.static_loss_scale};
  return {true,         c.initial_loss_scale, c.min_loss_scale, c.loss_scale_window,
          c.hysteresis, c.scale_rule};
}

double deviation_of(InitMethod method, double base, const ModelSpec& spec) {
  const auto layers = double(spec.layers()), width = double(spec.hidden_size);
  switch (method) {
    case InitMethod::kScaled:
      return base / std::sqrt(2 * layers);
    case InitMethod::kSingleScaled:
      return base / std::sqrt(layers);
    case InitMethod::kSmall:
      return std::sqrt(2 / (5 * width));
    case InitMethod::kWang:
      return 2 / (layers * std::sqrt(width));
    default:
      return base;
  }
}

int64_t recomputed_blocks(RunConfig& c, int64_t layers) {
  if (c.recompute && c.recompute_some) {
    if (!c.recompute_layers)
      refuse("--recompute-method block needs --recompute-num-layers; add it");
    return std::min(*c.recompute_layers, layers);
  }
  if (c.recompute_layers > (c.recompute ? 1 : 0))
    c.without_effect.emplace_back("--recompute-num-layers");
  return c.recompute ? layers : 0;
}

// Generation has no tensor or pipeline parallelism, and too few tokens in a pass for FP8.
RolloutRecipe rollout_recipe(const RunConfig& c, const Recipe& recipe) {
  for (const auto& [flag, is_given] :
       {std::pair("--tensor-model-parallel-size", recipe.layout.tensor > 1),
        {"--pipeline-model-parallel-size", recipe.layout.pipeline > 1},
        {"--context-parallel-size", recipe.layout.context > 1},
        {"--expert-model-parallel-size", recipe.layout.expert > 1},
        {"--fp8-format", recipe.fp8.has_value()},
        {"--rampup-batch-size", !c.batch_ramp.empty()}}) {
    if (is_given)
      refuse(
          "{} does not go with --objective grpo; leave it out. ZeRO, --lora-rank and "
          "--load-in-4bit save memory too",
          flag);
  }
  const int64_t group = c.grpo.num_generations;
  if (recipe.batch.full % group != 0) {
    refuse(
        "--global-batch-size {} counts completions, and must hold whole groups of "
        "--num-generations {}; use {}",
        recipe.batch.full, group, round_up(recipe.batch.full, std::lcm(group, recipe.layout.data)));
  }
  return {group, c.grpo.max_completion_length.value(), c.grpo.sampling_batch, c.grpo.sampling};
}

std::optional<RouterLosses> router_losses(RunConfig& c, const ModelSpec& spec,
                                          const Recipe& recipe) {
  if (!spec.first_experts()) return std::nullopt;
  if (spec.four_bit) refuse("a mixture of experts cannot be in 4 bits; leave --load-in-4bit out");
  const RouterLosses losses = choose_router_losses(c.router);
  if (losses.bias_rate > 0 && spec.lora)
    refuse(
        "an adapter cannot hold a changed expert bias; leave --moe-router-enable-expert-bias out");
  if (losses.bias_rate > 0 && !spec.first_experts().value().has_choice_bias)
    refuse("the loaded model has no expert bias; leave --moe-router-enable-expert-bias out");
  if (c.router.bias_rate && !c.router.moves_bias)
    c.without_effect.emplace_back(
        "--moe-router-bias-update-rate (without --moe-router-enable-expert-bias)");
  if (c.router.balancing == Values{"none"} && !c.router.balance_weight.empty())
    c.without_effect.emplace_back("--moe-aux-loss-coeff (with the balancing type none)");
  if (!recipe.dpo_beta && !recipe.rollouts) return losses;
  if (losses.balance > 0 || losses.z > 0 || losses.bias_rate > 0)
    refuse("the router's losses go only with next-token prediction; leave the --moe- flags out");
  return std::nullopt;
}

void check_dmc(const RunConfig& c, const ModelSpec& spec, const Recipe& recipe) {
  if (const std::string_view lack = why_not_dmc(spec); !lack.empty())
    refuse("this model has {}, for which DMC is not defined; choose another model", lack);
  for (const LayerSpec& layer : spec.blocks) {
    const AttentionSpec& attention = layer.attention;
    if (attention.gated || attention.values_from_keys || attention.soft_cap > 0)
      refuse(
          "DMC cannot be trained with this model's gated, capped or shared attention; choose "
          "another model");
  }
  if (const std::string flag = why_not_dmc(spec, recipe.layout); !flag.empty())
    refuse_layout(
        fmt::format("DMC cannot be trained with {}; use data ranks and --zero-stage", flag));
  if (spec.lora && recipe.dmc.value().ramp_end > 0)
    refuse(
        "DMC's first two stages retrain the model's own weights; leave --lora-rank out, or merge "
        "the adapter first");
  if (recipe.dmc.value().ratio > double(recipe.sequence_length))
    refuse("rows of {} tokens cannot be compressed {} times; raise --seq-length",
           recipe.sequence_length, recipe.dmc.value().ratio);
  if (recipe.dpo_beta || recipe.rollouts)
    refuse(
        "DMC goes only with next-token prediction; leave --objective out, or tune the plain model "
        "first and retrofit the result");
  const Duration& decay = c.decay_length;
  for (const auto& [flag, is_given] :
       {std::pair("--rampup-batch-size", !c.batch_ramp.empty()),
        {"--lr-formula", c.lr_formula != LrFormula::kMegatron},
        {"--lr-decay-iters (or -samples)", decay.iterations || decay.samples || decay.tokens}}) {
    if (is_given && c.dmc.retrofit)
      refuse(
          "--dmc-retrofit lowers the learning rate in its third stage, which {} would upset; leave "
          "that out, or run the stages one by one",
          flag);
  }
  if (recipe.dmc.value().ramp_end > 0 && (c.keep_best || c.target_loss))
    refuse("{} would prefer a model that does not compress yet; leave it out",
           c.keep_best ? "--keep-best" : "--target-validation-loss");
}

// NVIDIA's rate is 3e-5 at a width of 4,096. The decisions' logits start at 0 and must grow past
// the offset within the second stage, at a speed of about their rate times the width. In a run as
// long as NVIDIA's, with batches as large, the common rate does that.
void choose_dmc_rates(RunConfig& c, const ModelSpec& spec, Recipe& recipe) {
  constexpr double kUsualRate = 3e-5 * 4096, kGrowth = 4000, kLargestRate = 0.02, kFewTokens = 8192,
                   kAmpleTokens = 0x1p22;
  DmcRecipe& dmc = recipe.dmc.value();
  const auto width = double(spec.hidden_size), ramp = double(dmc.ramp_end - dmc.fade_end);
  // A fresh Adam's first steps at the default rate can ruin a small model.
  Duration& warmup = c.warmup;
  if (!c.lr && !spec.lora && !warmup.iterations && !warmup.samples && !warmup.tokens &&
      !c.warmup_fraction)
    warmup.iterations = std::min<int64_t>(100, recipe.iterations / 10);
  // The noise of a small batch undoes what the model knew, so its rate falls by Adam's square-root
  // rule.
  const auto tokens = double(recipe.batch.full * recipe.sequence_length);
  if (!spec.lora)
    c.lr = c.lr.value_or(kUsualRate / width * std::sqrt(std::min(1.0, tokens / kFewTokens)));
  if (spec.lora && c.dmc.rate_multiplier)
    c.without_effect.emplace_back("--dmc-lr-multiplier (with LoRA)");
  if (c.dmc.retrofit && !c.dmc.rate_multiplier) {
    const double rate = std::min(kLargestRate, kGrowth / width / std::max(ramp, 1.0));
    const bool is_ample = ramp >= 6000 && tokens >= kAmpleTokens;
    c.dmc.rate_multiplier =
        is_ample || c.lr == 0 ? 1 : std::clamp(std::round(rate / c.lr.value()), 1.0, 1e6);
  }
  dmc.rate_multiplier = c.dmc.rate_multiplier.value_or(1);
  if (c.decoupled_lr)
    refuse(
        "--decoupled-lr does not go with DMC, whose decisions have the second rate; leave it out");
}

void check_four_bits(const RunConfig& c, const ModelSpec& spec) {
  if (!spec.four_bit) return;
  if (!spec.lora) {
    refuse("4-bit weights cannot be trained; add --lora-rank 16 to train adapters on them, or {}",
           c.lora.base.in_4bit ? "leave --load-in-4bit out"
                               : "dequantise the model with `megalith convert`");
  }
  if (c.fp8.gradient_type) refuse("FP8 does not go with a 4-bit model; add --fp8-format none");
}

}  // namespace

int64_t sequence_length_for(const ModelSpec& spec, std::optional<int64_t> given) {
  if (given > spec.max_positions) {
    refuse("--seq-length {} is past the model's context of {} positions; lower it{}", *given,
           spec.max_positions,
           spec.learned_positions
               ? ""
               : ", or lengthen the context in training with a new --rotary-base, a --yarn-factor "
                 "or only --max-position-embeddings");
  }
  return given.value_or(std::min<int64_t>(spec.max_positions, 1024));
}

int64_t usual_micro_batch(int64_t sequence_length) {
  return std::max<int64_t>(1, 2048 / sequence_length);
}

Recipe stored_recipe(RunConfig stored) {
  Recipe recipe{.sequence_length = stored.sequence_length.value_or(1)};
  stored.lr = stored.lr.value_or(0);
  choose_batches(stored, recipe);
  // A length in epochs is not known here, and was long enough.
  if (stored.dmc.retrofit) recipe.dmc = choose_dmc_recipe(stored.dmc, INT64_MAX);
  recipe.lr = rate_schedule(stored, recipe);
  recipe.decoupled_lr = decoupled_schedule(stored, recipe.lr);
  return recipe;
}

Recipe make_recipe(RunConfig& c, const ModelSpec& spec, const DropoutProbabilities* loaded,
                   int ranks) {
  Recipe recipe{.type = c.precision.type(),
                .sequence_length = sequence_length_for(spec, c.sequence_length),
                .recomputed_blocks = recomputed_blocks(c, spec.layers()),
                .seed = uint32_t(c.seed),
                .init_std = deviation_of(c.init_method, c.init_std, spec),
                .output_init_std = deviation_of(c.output_init_method, c.init_std, spec),
                .adam = c.adam};
  c.sequence_length = recipe.sequence_length;
  recipe.layout = make_layout(c.layout, spec, recipe.sequence_length, ranks, c.without_effect);
  check_four_bits(c, spec);
  recipe.fp8 = choose_fp8(c.fp8, recipe.type, spec, recipe.layout, recipe.sequence_length);
  choose_batches(c, recipe);

  if (c.data.examples.has_preferences()) recipe.dpo_beta = float(c.dpo_beta.value_or(0.1));
  if (c.data.examples.has_prompts()) recipe.rollouts = rollout_recipe(c, recipe);
  const bool has_length = !c.epochs || c.epoch.samples > 0;  // A plan may lack the data.
  recipe.dmc = choose_dmc_recipe(
      c.dmc, has_length || c.dmc.stage_steps.empty() ? recipe.iterations : INT64_MAX);
  if (recipe.dmc) check_dmc(c, spec, recipe);
  // Dropout's noise would drown the small differences that DPO learns from. DMC has noise of its
  // own.
  const DropoutProbabilities usual = recipe.dpo_beta || recipe.dmc ? DropoutProbabilities()
                                     : loaded                      ? *loaded
                                              : DropoutProbabilities{0.1, 0.1, 0.1};
  recipe.dropout = {c.hidden_dropout.value_or(usual.embedding),
                    c.hidden_dropout.value_or(usual.hidden),
                    c.attention_dropout.value_or(usual.attention)};
  // Not every config.json has a key for hidden dropout, so a new model stores it as a flag.
  if (!loaded) c.hidden_dropout = recipe.dropout.hidden;

  if (recipe.dpo_beta || recipe.rollouts) c.lr = c.lr.value_or(spec.lora ? 1e-5 : 1e-6);
  if (recipe.dmc) choose_dmc_rates(c, spec, recipe);
  c.lr = c.lr.value_or(spec.lora ? 2e-4 : loaded ? 2e-5 : 6e-4);
  recipe.lr = rate_schedule(c, recipe);
  const LrSchedule& lr = recipe.lr;
  if (lr.warmup > lr.end) {
    warn_of("doubtful-setting",
            "the warm-up ({} samples) outlasts the decay ({}), so the learning rate never falls "
            "from --lr",
            lr.warmup, lr.end);
  }
  recipe.decoupled_lr = decoupled_schedule(c, lr);
  if (c.z_loss > 0 && (recipe.dpo_beta || recipe.rollouts))
    refuse("--z-loss goes only with next-token prediction; leave it out under this --objective");
  recipe.z_loss = float(c.z_loss);
  recipe.router_losses = router_losses(c, spec, recipe);
  if (!c.phase_transitions.empty() && recipe.batch.increment > 0)
    refuse(
        "--phase-transition-iterations needs a fixed batch, as in Megatron; leave "
        "--rampup-batch-size out");
  recipe.weight_decay = weight_decay_schedule(c, recipe);
  recipe.loss_scale = loss_scale_policy(c, recipe.type);
  return recipe;
}

}  // namespace megalith
