#include "train/trainer.h"

#include "base/caught.h"
#include "base/log.h"
#include "base/os/interrupt.h"
#include "base/os/job_clock.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "train/metrics/mlperf_log.h"
#include "train/metrics/profiler.h"
#include "train/metrics/reporter.h"
#include "train/objective/objective.h"
#include "train/preflight.h"
#include "train/resume/stored_paths.h"
#include "train/saver.h"
#include "train/start.h"

namespace megalith {
namespace {

class Trainer {
 public:
  Trainer(const Job& job, const Mesh& mesh, Workspace& workspace, const Backend& backend,
          bool saves_in_background)
      : job_(job),
        config_(job.config),
        recipe_(job.recipe),
        model_(job.model.spec, job.plan_input().model_options(), workspace, mesh),
        runner_(model_, job.plan_input().step_shape()),
        consensus_(runner_.consensus()),
        state_(start_run(job, model_)),
        saved_at_(state_.iteration),
        stored_paths_(store_paths(job.stored_settings, config_.save.empty() ? "." : config_.save)),
        profiler_(config_, state_.iteration, recipe_.iterations, job.world, consensus_),
        saver_(job, model_, consensus_, saves_in_background) {
    // A run that reached its target loss continues if the new target is lower.
    if (state_.target_reached_with.value_or(INFINITY) <= config_.target_loss) {
      outcome_.reached_target = true;
      info("that run has reached its target already; lower --target-validation-loss to train on");
    } else {
      state_.target_reached_with.reset();
    }
    consensus_.together([&] {
      resume_fp8(job, runner_.amax_history());
      objective_ = make_objective(job, model_, runner_);
      if (job.world.rank() > 0) return;
      if (!config_.mlperf_log.empty()) mlperf_.emplace(job, backend.describe());
      const double flops = training_flops_per_token(model_.spec(), recipe_.sequence_length);
      reporter_.emplace(
          config_, recipe_, state_,
          Flops{flops, backend.peak_flops(recipe_.type), job.world.size()},
          job.is_fine_tuning() ? std::optional(job.train->samples_per_epoch()) : std::nullopt);
      if (!job.destination) return;
      job.destination->set_aside_after(state_.iteration);
      job.destination->begin(job.key);
      if (!finished()) prune(state_);  // The next checkpoint may need the disk space.
    });
  }

  Outcome run() {
    catch_interrupts();
    if (config_.exit_minutes) note_time_limit(60 * *config_.exit_minutes);
    try {
      runner_.queue_first_weights();
      const bool is_ready = objective_->prepare();
      if (state_.owes_validation) validate();
      if (is_ready && state_.iteration == 0 && config_.save_iterations.contains(0) &&
          !job_.earlier_state()) {
        saved_at_ = -1;
        save();
      }
      // The starting weights' loss is only for comparison: it is never the best, and meets no
      // target.
      if (is_ready && state_.iteration == 0 && (job_.is_fine_tuning() || recipe_.dmc) &&
          validation_is_due() && config_.mlperf_log.empty())
        evaluate_on(Split::kValid, 0, job_.validation_samples);
      while (!finished() && !consensus_.signal() && step()) {
        profiler_.after_step(state_.iteration);
        if (finished() || validation_is_due()) validate();
        if (save_is_due(state_.iteration)) save();
        if (exit_is_due(job_seconds())) break;
      }
      if (finished()) {  // Before anything that could fail.
        save();
        finish_saving();
      }
      profiler_.finish();
      if (!outcome_.reached_target) note([&](MlperfLog& log, int64_t at) { log.stop(at, false); });
      save();
      finish_saving();
      keep_best();
      require_an_update();
      if (outcome_.loss && finished()) {
        outcome_.test = evaluate_on(Split::kTest, 0, job_.test_samples);
      }
      runner_.wait_for_transfers();
      consensus_.vote();
    } catch (const SharedError& error) {
      stop_on(error);
    } catch (const Error& error) {
      job_.world.abort_job(error);
      stop_on(error);
    } catch (...) {
      job_.world.abort_job(caught_error());
      throw;
    }
    outcome_.checkpoint = saver_.latest();
    outcome_.iteration = state_.iteration;
    outcome_.signal = consensus_.signal();
    return outcome_;
  }

 private:
  bool finished() const {
    return state_.iteration >= recipe_.iterations || outcome_.reached_target;
  }

  bool validation_is_due() const {
    return state_.iteration % config_.eval_interval == 0 &&
           state_.iteration >= config_.first_evaluation.value_or(0);
  }

  bool save_is_due(int64_t iteration) const {
    return iteration % config_.save_interval == 0 || config_.save_iterations.contains(iteration);
  }

  void note(const std::function<void(MlperfLog&, int64_t samples)>& event) {
    if (mlperf_) consensus_.attempt([&] { event(*mlperf_, state_.consumed_samples); });
  }

  // The ranks' clocks differ, so they vote on whether the time is up.
  bool exit_is_due(double seconds) {
    if (config_.exit_interval && state_.iteration % *config_.exit_interval == 0) return true;
    if (config_.phase_transitions.contains(state_.iteration)) return true;
    return config_.exit_minutes && consensus_.vote(seconds >= 60 * *config_.exit_minutes) > 0;
  }

  // Returns false if the step was interrupted, which leaves the weights and the state unchanged.
  bool step() {
    job_.world.note_step(state_.iteration + 1);
    note(&MlperfLog::before_step);
    StepRecord record{.samples = recipe_.batch.at(state_.consumed_samples),
                      .learning_rate = recipe_.lr.at(state_.updated_samples),
                      .loss_scale = state_.loss_scale.value};
    record.tokens = record.samples * recipe_.sequence_length;
    bool whole = false;
    profiler_.watch(state_.iteration, [&] {
      const Stopwatch clock;
      whole = objective_->load_step(state_, record.samples) &&
              runner_.queue_gradients({recipe_.dropout, recipe_.seed, uint32_t(state_.iteration)});
      if (whole) {
        runner_.queue_update({recipe_.adam, record.learning_rate,
                              recipe_.weight_decay.at(state_.updated_samples), state_.updates + 1,
                              recipe_.decoupled_lr
                                  ? std::optional(recipe_.decoupled_lr->at(state_.updated_samples))
                                  : std::nullopt});
      }
      record.result = runner_.finish();
      record.seconds = clock.seconds();
      return whole;
    });
    if (!whole) return false;
    objective_->finish_step(record);
    saver_.confirm(std::isfinite(record.result.loss));
    check_finite(record);

    state_.iteration += 1;
    state_.consumed_samples += record.samples;
    state_.updates += record.skipped() ? 0 : 1;
    state_.updated_samples += record.skipped() ? 0 : record.samples;
    state_.loss_scale.update(recipe_.loss_scale, record.skipped());
    last_batch_ = state_.consumed_samples - record.samples;
    outcome_.loss = record.result.loss;
    if (reporter_) consensus_.attempt([&] { reporter_->step(state_, record); });
    saver_.poll();
    return true;
  }

  // In fp16 an overflowing gradient only skips the step, as long as the loss scale can still fall.
  void check_finite(const StepRecord& record) {
    constexpr int64_t kMaxStaticSkips = 20;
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
    if (policy.dynamic ? record.loss_scale <= policy.min_scale
                       : skips_in_a_row_ >= kMaxStaticSkips) {
      throw SharedError(
          Error(Status::kFailed, cause::kNonFiniteLoss,
                fmt::format("the gradients still overflow at iteration {}, with {} {}; lower it "
                            "or --lr (now {}), or use --bf16",
                            iteration, policy.dynamic ? "--min-loss-scale" : "--loss-scale",
                            record.loss_scale, recipe_.lr.peak)));
    }
  }

  // A run that has steps left may still find its loss scale when it is resumed.
  void require_an_update() const {
    const bool never_updated =
        job_.resumes() && state_.iteration > 0 && state_.updated_samples == 0;
    if (state_.updates > 0 || !(outcome_.loss || never_updated) || outcome_.reached_target) return;
    if (!finished())
      return warn_of("nothing-learnt", "every step so far overflowed, and was skipped");
    const bool dynamic = recipe_.loss_scale.dynamic;
    throw SharedError(Error(
        Status::kFailed, cause::kNonFiniteLoss,
        fmt::format("every step overflowed in fp16, so nothing was learnt; start again with {} "
                    "far below {}{}, or with --bf16",
                    dynamic ? "--initial-loss-scale" : "--loss-scale", state_.loss_scale.value,
                    dynamic ? ", with more steps" : "")));
  }

  [[noreturn]] void diverged(const std::string& what) const {
    throw SharedError(Error(
        Status::kFailed, cause::kNonFiniteLoss,
        fmt::format("{}; lower --lr (now {}) or lengthen the warm-up{}", what, recipe_.lr.peak,
                    recipe_.fp8                   ? ", or add --fp8-format none"
                    : recipe_.type == DType::kF16 ? ", or use --bf16"
                                                  : "")));
  }

  std::optional<Evaluation> evaluate_on(Split split, int64_t first, int64_t count) {
    auto result =
        objective_->data(split) ? objective_->evaluate(split, first, count) : std::nullopt;
    if (result && reporter_)
      consensus_.attempt([&] { reporter_->evaluation(split, state_, *result); });
    return result;
  }

  // Each validation reads the next samples of its data set, unless its losses must be comparable or
  // it reads them all. The offset is computed from the iteration, so it needs no stored state.
  int64_t first_to_validate(int64_t steps_before) const {
    if (config_.keep_best || job_.validates_in_full) return 0;
    return steps_before / config_.eval_interval * job_.validation_samples;
  }

  void validate() {
    if (!job_.validation) return;
    note(&MlperfLog::before_evaluation);
    const auto result = outcome_.validation = evaluate_on(
        Split::kValid, first_to_validate(state_.iteration - 1), job_.validation_samples);
    note([&](MlperfLog& log, int64_t at) { log.after_evaluation(at, result); });
    state_.owes_validation = !result;
    if (!result) return;

    if (config_.target_loss && result->loss <= *config_.target_loss) {
      outcome_.reached_target = true;
      state_.target_reached_with = result->loss;
      note([&](MlperfLog& log, int64_t at) { log.stop(at, true); });
      info("the validation loss has reached its target of {}", *config_.target_loss);
    }
    if (config_.keep_best && result->loss < state_.best_loss.value_or(INFINITY)) {
      before_best_ = state_;
      const int64_t beaten = std::exchange(state_.best_iteration, state_.iteration);
      // A best checkpoint from before this start is kept: it may have ended a run, and be in use.
      const bool saved_for_that = std::exchange(has_saved_best_, true) && !save_is_due(beaten);
      state_.best_loss = result->loss;
      state_.best_validation_digest = job_.validation_digest;
      saved_at_ = -1;
      save([=, this, best = state_.iteration] {
        job_.destination->mark_best(best);
        if (saved_for_that && beaten != best) job_.destination->remove(beaten);
      });
    }
  }

  void keep_best() {
    if (!job_.destination || !state_.best_loss) return;
    consensus_.together(
        [&] { outcome_.best = job_.destination->mark_best(state_.best_iteration); });
    outcome_.best_loss = state_.best_loss;
  }

  // A step's loss is computed before its update, so it cannot show that the new weights are broken.
  // Broken weights must not become the latest checkpoint, or cause the last good one to be pruned.
  void check_weights() {
    try {
      runner_.load_batch(*objective_->data(Split::kTrain), last_batch_, 1);
    } catch (const SharedError&) {
      return;  // The data has changed, which is a reason to save.
    }
    runner_.queue_loss();
    if (const double loss = runner_.finish().loss; !std::isfinite(loss)) {
      diverged(fmt::format("the loss is {} after iteration {}", loss, state_.iteration));
    }
  }

  // Waits for the save in the background, if there is one. No step has followed one that still
  // awaits its confirmation, so the weights are those that it holds.
  void finish_saving() {
    try {
      if (saver_.awaits_confirmation()) check_weights();
    } catch (...) {
      saver_.confirm(false);
      throw;
    }
    saver_.confirm(true);
    saver_.wait();
  }

  void save(const std::function<void()>& then = [] {}) {
    if (!job_.destination || saved_at_ == state_.iteration) return;
    const Stopwatch clock;
    finish_saving();  // Also raises any pending error, so that it is not taken for this save's.
    saved_at_ = state_.iteration;  // Also if it fails, so that it is not tried again.
    if (!saver_.in_background()) check_weights();
    if (before_best_ && state_.best_iteration < state_.iteration &&
        iteration_of(saver_.latest()) < state_.best_iteration) {  // That save has failed.
      state_.best_loss = before_best_->best_loss;
      state_.best_iteration = before_best_->best_iteration;
    }

    const SaveInProgress saving;
    runner_.wait_for_transfers();
    consensus_.together([&] {
      job_.destination->write_private(kOutsideFoldersName, stored_paths_.outside_folders);
    });
    Manifest manifest{.state = state_,
                      .settings = stored_paths_.settings,
                      .data = job_.train_size,
                      .data_digest = job_.data_digest,
                      .base_digest = job_.base_digest};
    if (config_.epochs) manifest.epoch_samples = config_.epoch.samples;
    if (job_.train_blend)
      manifest.training_blend = job_.train_blend->state_at(state_.consumed_samples);
    if (job_.validation_blend) {
      manifest.validation_blend =
          job_.validation_blend->state_at(first_to_validate(state_.iteration));
    }
    std::map<std::string, std::string> side_files = job_.side_files;
    side_files.merge(objective_->files());
    if (reporter_) reporter_->draw();
    saver_.save(
        {model_, job_.model, std::move(side_files), manifest, !config_.skip_saving_optimizer,
         runner_.amax_history().save(),
         job_.other_towers ? &job_.other_towers->tensors() : nullptr},
        [this, then, state = state_] {
          then();
          prune(state);
        },
        clock);
  }

  void prune(const RunState& state) const {
    if (!config_.keep_last) return;
    job_.destination->prune(state.iteration, *config_.keep_last,
                            state.best_loss ? state.best_iteration : -1);
  }

  // A bad sample or a full log disk leaves the model sound, so the work so far is saved.
  [[noreturn]] void stop_on(const Error& error) {
    try {
      if (error.cause() == cause::kNonFiniteLoss) {
        saver_.confirm(false);
      } else {
        save();
      }
      finish_saving();
      runner_.wait_for_transfers();
    } catch (const Error& second) {
      if (!dynamic_cast<const SharedError*>(&second)) job_.world.abort_job(second);
      if (std::string_view(second.what()) != error.what())
        warn_of("not-saved", "the run could not be saved: {}", second.what());
    }
    throw SharedError(Error(Status::kFailed, error.cause(),
                            saver_.latest().empty()
                                ? error.what()
                                : fmt::format("{}. The last good checkpoint is {}", error.what(),
                                              saver_.latest().string())));
  }

  const Job& job_;
  const RunConfig& config_;
  const Recipe& recipe_;
  Outcome outcome_;
  Model model_;
  StepRunner runner_;
  Consensus& consensus_;
  RunState state_;
  int64_t saved_at_;
  const StoredPaths stored_paths_;
  Profiler profiler_;
  std::unique_ptr<Objective> objective_;
  std::optional<RunState> before_best_;  // Before the latest best that this start has found.
  bool has_saved_best_ = false;
  int64_t last_batch_ = job_.first_sample(), skips_in_a_row_ = 0;
  std::optional<Reporter> reporter_;  // This and the next exist only on rank 0.
  std::optional<MlperfLog> mlperf_;
  Saver saver_;  // The last, so that its thread ends before anything that it uses.
};

}  // namespace

Outcome train(const Job& job, Backend& backend) {
  const Recipe& recipe = job.recipe;
  const Mesh mesh(recipe.layout, job.world, backend);
  MemoryPlanInput input = job.plan_input();
  std::optional<Workspace> dry;
  RankPlan needs = dry_run(input, job.world.rank(), dry.emplace());
  if (input.saves_in_background && !has_room_for_snapshot(job.world, needs, backend)) {
    input.saves_in_background = false;
    needs = dry_run(input, job.world.rank(), dry.emplace());
  }
  const MemoryPlan& plan = needs.memory;
  preflight(job, plan, backend);
  Workspace workspace(
      backend, *dry,
      "lower --micro-batch-size or --seq-length, add --recompute-granularity full, "
      "or choose a smaller model; `megalith plan --device-memory` lists the layouts "
      "that fit",
      [&] { check_training(job, backend); });
  workspace.host_threads = choose_threads(job.config.common.threads).count;
  Outcome outcome = before_start([&] {
                      return Trainer(job, mesh, workspace, backend, input.saves_in_background);
                    }).run();
  outcome.planned = plan;
  outcome.used = workspace.peaks();
  for (const std::string& peak : job.world.gather(std::to_string(outcome.used.total()))) {
    outcome.peak_bytes.push_back(std::stoll(peak));
  }
  return outcome;
}

}  // namespace megalith
