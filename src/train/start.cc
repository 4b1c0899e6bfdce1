#include "train/start.h"

#include "base/log.h"
#include "base/strings.h"
#include "params/initializer.h"
#include "train/resume/foreign_run.h"

namespace megalith {
namespace {

void announce(const Job& job, const Model& model) {
  const Recipe& recipe = job.recipe;
  const ParamTable& table = model.params().table();
  info("model: {} parameters in {}; {}", human_count(table.count()), recipe.precision(),
       describe(model.spec()));
  if (const int64_t idle = model.spec().idle_parameters(); idle > 0) {
    const auto is_on_experts = [](const std::string& site) { return contains(site, ".experts."); };
    const bool leaves_them =
        model.spec().lora && std::ranges::none_of(model.spec().lora.sites, is_on_experts);
    info("a token uses {} of them{}", human_count(table.count() - idle),
         leaves_them ? "; the experts get adapters only with --lora-target-parameters" : "");
  }
  if (model.spec().lora) {
    info("training {} of them ({:.2g}%){}", human_count(table.trained_count()),
         100 * double(table.trained_count()) / double(table.count()),
         model.spec().lora.trains_vocabulary ? ", the embedding and the head included" : "");
  }
  const auto is_dequantized = [&](Param param) {
    return table[param].is_linear && table[param].type != DType::k4Bit;
  };
  if (const int64_t count = std::ranges::count_if(table.all(), is_dequantized);
      model.spec().four_bit && count > 0) {
    info(
        "{} of the linear layers are held in {}, since their files have them so or a rank's inputs "
        "are no multiple of {}",
        count, name_of(recipe.type), FourBitRow::kGroup);
  }
  info(
      "recipe: {} steps of {} x {} tokens, {} samples at a time; learning rate {}, weight decay "
      "{}, dropout {} (attention {})",
      human_count(recipe.iterations), recipe.batch.full, recipe.sequence_length, recipe.micro_batch,
      recipe.lr.peak, recipe.weight_decay.end, recipe.dropout.hidden, recipe.dropout.attention);
  if (const auto& losses = recipe.router_losses) {
    if (losses->balance > 0 && losses->loads == RouterLosses::Loads::kOfMicroBatch)
      info("aux_loss balances each micro-batch, so the loss curve depends on --micro-batch-size");
    if (losses->balance > 0 && losses->loads == RouterLosses::Loads::kOfStep) {
      info(
          "global_aux_loss balances a step's micro-batches so far, so the loss curve depends on "
          "--micro-batch-size and on the number of data ranks");
    }
    if (losses->balance == 0 && losses->bias_rate == 0 && !job.source &&
        job.config.router.balancing != Values{"none"}) {
      warn_of("doubtful-setting",
              "nothing balances the experts, as in Megatron by default, so a few may get all the "
              "tokens; add --moe-aux-loss-coeff 1e-2");
    }
  }
  if (const int64_t original = model.spec().first_rotary().value_or(RotarySpec()).short_positions) {
    info("LongRoPE: every sequence takes the {} factors, because --seq-length is {} {}",
         recipe.sequence_length > original ? "long" : "short",
         recipe.sequence_length > original ? "above" : "at most", original);
  }
}

RunState resume(const Job& job, const Model& model, RunState state) {
  const Recipe& recipe = job.recipe;
  const Checkpoint& source = job.source.value();
  const bool whole = !job.config.skip_loading_optimizer;
  if (!whole) {
    source.load_weights(model, recipe.seed);
    state.updates = 0;
    state.loss_scale = LossScale::first(recipe.loss_scale);
  } else if (job.resumes()) {
    source.load_training_state(model);
    if (!recipe.loss_scale.dynamic || !source.manifest().value().settings.contains("--fp16"))
      state.loss_scale = LossScale::first(recipe.loss_scale);
  } else {
    continue_optimizer(source, model, recipe, state);
  }
  state.lr_restart = job.lr_restart;
  // The best so far may be in another folder than this run's.
  if (!fs::exists(iteration_folder(job.config.save, state.best_iteration))) state.best_loss.reset();
  if (state.best_loss && !state.best_validation_digest.empty() &&
      state.best_validation_digest != job.validation_digest) {
    warn_of("resume-differs", "the validation samples have changed, so --keep-best starts anew");
    state.best_loss.reset();
  }

  info("resuming {} after iteration {}", source.folder().string(), state.iteration);
  if (!whole) {
    warn_of("resume-differs",
            "the run goes on from sample {} at a learning rate of {:.3g}, but Adam's moments start "
            "afresh",
            human_count(state.consumed_samples), recipe.lr.at(state.updated_samples));
  }
  if (state.iteration >= recipe.iterations) {
    warn_of("doubtful-setting", "that run is already finished; raise {} to train on",
            job.config.epochs ? "--epochs" : "--train-iters");
  }
  return state;
}

}  // namespace

void resume_fp8(const Job& job, AmaxHistory& history) {
  if (!job.resumes() || job.config.skip_loading_optimizer || !job.recipe.fp8) return;
  const Manifest& manifest = job.source->manifest().value();
  if (!manifest.files.contains(std::string(kAmaxHistoryName))) return;
  verify_files(job.source->folder(), manifest, kAmaxHistoryName, {});
  if (!history.load(TensorFiles(job.source->folder() / kAmaxHistoryName).tensors()))
    info("more layers are in FP8 than before, so their amax history starts afresh");
}

RunState start_run(const Job& job, const Model& model) {
  announce(job, model);
  if (!keeps_its_weights(job.config) && !job.config.no_save)
    info("a run on --mock-data keeps no checkpoint unless it has --save");

  if (const std::optional<RunState> earlier = job.earlier_state())
    return resume(job, model, *earlier);
  if (job.source) {
    job.source->load_weights(model, job.recipe.seed);
    info("starting from the weights of {}", job.source->folder().string());
  } else {
    ParamInitializer(model.params()).initialise(job.recipe.seed);
  }
  return {.loss_scale = LossScale::first(job.recipe.loss_scale)};
}

}  // namespace megalith
