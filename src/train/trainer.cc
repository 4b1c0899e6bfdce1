#include "train/trainer.h"

#include "base/caught.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"
#include "params/filling.h"
#include "train/preflight.h"
#include "train/reporter.h"

namespace megalith {
namespace {

class Trainer {
 public:
  Trainer(const Job& job, const Mesh& mesh, Workspace& workspace, double peak_flops)
      : job_(job),
        config_(job.config),
        recipe_(job.recipe),
        model_(job.model.spec, job.blueprint().model_options(), workspace, mesh),
        stepper_(model_, job.blueprint().step_shape()),
        consensus_(stepper_.consensus()),
        state_(start()),
        saved_at_(state_.iteration) {
    consensus_.together([&] {
      if (job.world.rank() > 0) return;
      const double flops = training_flops_per_token(model_.spec(), recipe_.sequence_length);
      reporter_.emplace(config_, recipe_, state_, Flops{flops, peak_flops, job.world.size()});
    });
  }

  Outcome run() {
    catch_interrupts();
    try {
      const Stopwatch clock;
      if (state_.owes_validation) validate();
      if (state_.iteration == 0 && config_.save_iterations.contains(0) && !job_.earlier_state()) {
        saved_at_ = -1;
        save();
      }
      while (state_.iteration < recipe_.iterations && !consensus_.signal() && step()) {
        const bool last = state_.iteration == recipe_.iterations;
        if (last || state_.iteration % config_.eval_interval == 0) validate();
        if (last || save_is_due()) save();
        if (exit_is_due(clock.seconds())) break;
      }
      save();
      if (outcome_.loss && state_.iteration == recipe_.iterations) {
        outcome_.test = evaluate_on(Split::kTest, job_.test.get(), 0, job_.test_samples);
      }
      stepper_.settle();
      consensus_.vote();
    } catch (const SharedError& error) {
      stop_on(error);
    } catch (const Error& error) {
      job_.world.abandon(error);
      stop_on(error);
    } catch (...) {
      job_.world.abandon(caught_error());
      throw;
    }
    outcome_.iteration = state_.iteration;
    outcome_.signal = consensus_.signal();
    return outcome_;
  }

 private:
  RunState start() {
    const int64_t parameters = model_.params().table().count();
    info("model: {} parameters in {}; {}", human_count(parameters), name_of(recipe_.type),
         describe(model_.spec()));
    info(
        "recipe: {} steps of {} x {} tokens, {} samples at a time; learning rate {}, weight decay "
        "{}, dropout {} (attention {})",
        human_count(recipe_.iterations), recipe_.batch.full, recipe_.sequence_length,
        recipe_.micro_batch, recipe_.rate.peak, recipe_.weight_decay.end, recipe_.dropout.hidden,
        recipe_.dropout.attention);
    if (job_.destination) {
      job_.destination->check_room(model_);
    } else {
      warn("there is no --save, so the trained model will not be kept");
    }

    const LossScale fresh = LossScale::first(recipe_.loss_scale);
    RunState state{.loss_scale = fresh};
    if (const std::optional<RunState> earlier = job_.earlier_state()) {
      state = *earlier;
      const bool whole = job_.resumes() && !config_.skip_loading_optimizer;
      whole ? job_.source->load_training_state(model_) : job_.source->load_weights(model_);
      if (!whole) state.updates = 0;
      const bool was_fp16 = whole && job_.source->manifest()->settings.contains("--fp16");
      if (!recipe_.loss_scale.dynamic || !was_fp16) state.loss_scale = fresh;
      outcome_.checkpoint = job_.source->folder();
      info("resuming {} after iteration {}", outcome_.checkpoint.string(), state.iteration);
      if (!whole) {
        warn(
            "the run goes on from sample {} at a learning rate of {:.3g}, but Adam's moments start "
            "afresh",
            human_count(state.consumed_samples), recipe_.rate.at(state.updated_samples));
      }
      if (state.iteration >= recipe_.iterations) {
        warn("that run is already finished; raise --train-iters to train on");
      }
    } else if (job_.source) {
      job_.source->load_weights(model_);
      info("starting from the weights of {}", job_.source->folder().string());
    } else {
      Filling(model_.params()).initialise(recipe_.seed);
    }
    return state;
  }

  bool save_is_due() const {
    return state_.iteration % config_.save_interval == 0 ||
           config_.save_iterations.contains(state_.iteration);
  }

  // The ranks' clocks differ, so that takes a vote.
  bool exit_is_due(double seconds) {
    if (config_.exit_interval && state_.iteration % *config_.exit_interval == 0) return true;
    return config_.exit_minutes && consensus_.vote(seconds >= 60 * *config_.exit_minutes) > 0;
  }

  // False if an interruption cut it short, which leaves the weights and the state as they were.
  bool step() {
    job_.world.note_step(state_.iteration + 1);
    const Stopwatch clock;
    StepRecord record{.samples = recipe_.batch.at(state_.consumed_samples),
                      .learning_rate = recipe_.rate.at(state_.updated_samples),
                      .loss_scale = state_.loss_scale.value};
    stepper_.stage(*job_.train, state_.consumed_samples, record.samples, record.loss_scale);
    const bool whole =
        !consensus_.signal() &&
        stepper_.queue_gradients({recipe_.dropout, recipe_.seed, uint32_t(state_.iteration)});
    if (whole) {
      stepper_.queue_update({recipe_.adam, record.learning_rate,
                             recipe_.weight_decay.at(state_.updated_samples), state_.updates + 1});
    }
    record.result = stepper_.finish();
    record.seconds = clock.seconds();
    if (!whole) return false;
    check_finite(record);

    state_.iteration += 1;
    state_.consumed_samples += record.samples;
    state_.updates += record.skipped() ? 0 : 1;
    state_.updated_samples += record.skipped() ? 0 : record.samples;
    state_.loss_scale.update(recipe_.loss_scale, record.skipped());
    last_batch_ = state_.consumed_samples - record.samples;
    outcome_.loss = record.result.loss;
    if (reporter_) consensus_.attempt([&] { reporter_->step(state_, record); });
    return true;
  }

  // In fp16 an overflowing gradient only skips the step, for as long as that can help.
  void check_finite(const StepRecord& record) {
    constexpr int64_t kMostStaticSkips = 20;
    const LossScalePolicy& policy = recipe_.loss_scale;
    const int64_t iteration = state_.iteration + 1;
    skips_in_a_row_ = record.skipped() ? skips_in_a_row_ + 1 : 0;
    if (!std::isfinite(record.result.loss)) {
      diverged(fmt::format("the loss is {} at iteration {}", record.result.loss, iteration));
    }
    if (!record.skipped()) return;
    if (recipe_.type != DType::kF16) {
      diverged(fmt::format("the gradient's norm is {} at iteration {}", record.result.grad_norm,
                           iteration));
    }
    if (policy.dynamic ? record.loss_scale <= policy.least : skips_in_a_row_ >= kMostStaticSkips) {
      throw SharedError(
          Error(Status::kFailed, cause::kNonFiniteLoss,
                fmt::format("the gradients still overflow at iteration {}, with {} {}; lower it "
                            "or --lr (now {}), or use --bf16",
                            iteration, policy.dynamic ? "--min-loss-scale" : "--loss-scale",
                            record.loss_scale, recipe_.rate.peak)));
    }
  }

  [[noreturn]] void diverged(const std::string& what) const {
    throw SharedError(Error(
        Status::kFailed, cause::kNonFiniteLoss,
        fmt::format("{}; lower --lr (now {}) or lengthen the warm-up{}", what, recipe_.rate.peak,
                    recipe_.type == DType::kF16 ? ", or use --bf16" : "")));
  }

  std::optional<Evaluation> evaluate_on(Split split, const Dataset* data, int64_t first,
                                        int64_t count) {
    const auto result = data ? evaluate(stepper_, *data, first, count) : std::nullopt;
    if (result && reporter_)
      consensus_.attempt([&] { reporter_->evaluation(split, state_, *result); });
    return result;
  }

  // Validation moves on through its stream. Its place follows from the iteration, and needs no
  // state.
  void validate() {
    const int64_t first = (state_.iteration - 1) / config_.eval_interval * job_.validation_samples;
    outcome_.validation =
        evaluate_on(Split::kValid, job_.validation.get(), first, job_.validation_samples);
    state_.owes_validation = job_.validation && !outcome_.validation;
  }

  void save() {
    if (!job_.destination || saved_at_ == state_.iteration) return;
    consensus_.vote();             // An error that is owed must not pass for a failure to save.
    saved_at_ = state_.iteration;  // Also if it fails, so that it is not tried again.

    // A step's loss says nothing of the weights that it leaves. Ruined ones must not become the
    // latest checkpoint, or push out the last good one.
    stepper_.stage(*job_.train, last_batch_, 1);
    stepper_.queue_loss();
    if (const double loss = stepper_.finish().loss; !std::isfinite(loss)) {
      diverged(fmt::format("the loss is {} after iteration {}", loss, state_.iteration));
    }

    const Stopwatch clock;
    stepper_.settle();
    outcome_.checkpoint = job_.destination->save({model_,
                                                  job_.model,
                                                  job_.side_files,
                                                  {state_, job_.stored_settings, job_.train_size},
                                                  !config_.skip_saving_optimizer},
                                                 consensus_);
    if (config_.keep_last)
      consensus_.together([&] { job_.destination->prune(state_.iteration, *config_.keep_last); });
    info("saved {} in {:.1f} s", outcome_.checkpoint.string(), clock.seconds());
  }

  // A bad sample or a full log disk leaves the model sound, so the work so far is saved.
  [[noreturn]] void stop_on(const Error& error) {
    try {
      if (error.cause() != cause::kNonFiniteLoss) save();
      stepper_.settle();
    } catch (const Error& second) {
      if (!dynamic_cast<const SharedError*>(&second)) job_.world.abandon(second);
      warn("the run could not be saved: {}", second.what());
    }
    throw SharedError(Error(Status::kFailed, error.cause(),
                            outcome_.checkpoint.empty()
                                ? error.what()
                                : fmt::format("{}. The last good checkpoint is {}", error.what(),
                                              outcome_.checkpoint.string())));
  }

  const Job& job_;
  const RunConfig& config_;
  const Recipe& recipe_;
  Outcome outcome_;
  Model model_;
  Stepper stepper_;
  Consensus& consensus_;
  RunState state_;
  int64_t saved_at_;
  int64_t last_batch_ = 0, skips_in_a_row_ = 0;
  std::optional<Reporter> reporter_;  // Rank 0's.
};

}  // namespace

Outcome train(const Job& job, Backend& backend) {
  const Recipe& recipe = job.recipe;
  const Mesh mesh(recipe.layout, job.world, backend);
  Workspace dry;
  const MemoryPlan plan = rehearse(job.blueprint(), job.world.rank(), dry).memory;
  preflight(job, plan, backend);
  Workspace workspace(
      backend, dry,
      "lower --micro-batch-size or --seq-length, add --recompute-granularity full, "
      "or choose a smaller model; `megalith plan --device-memory` lists the layouts "
      "that fit");
  workspace.host_threads = choose_threads(job.config.common.threads).count;
  Outcome outcome = before_start([&] {
                      return Trainer(job, mesh, workspace, backend.peak_flops(recipe.type));
                    }).run();
  outcome.planned = plan;
  outcome.used = workspace.peaks();
  for (const std::string& peak : job.world.gather(std::to_string(outcome.used.total()))) {
    outcome.peak_bytes.push_back(std::stoll(peak));
  }
  return outcome;
}

}  // namespace megalith
