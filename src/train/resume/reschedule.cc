#include "train/resume/reschedule.h"

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

const Values kWarmupFlags = {"--lr-warmup-iters", "--lr-warmup-samples", "--lr-warmup-tokens",
                             "--lr-warmup-fraction"};

// Whether one of the flags is given, and whether it differs from the stored one.
std::pair<bool, bool> given_and_changed(const Job& job, const Values& flags) {
  bool is_given = false, is_changed = false;
  for (const std::string& flag : flags) {
    if (!job.given.settings.contains(flag)) continue;
    is_given = true;
    is_changed |= !job.earlier_settings.contains(flag) ||
                  !same_values(job.earlier_settings.at(flag), job.given.settings.at(flag));
  }
  return {is_given, is_changed};
}

Recipe restarted(Recipe recipe, const std::optional<LrRestart>& restart) {
  if (!restart) return recipe;
  if (auto& own = recipe.decoupled_lr) {
    const double ratio = recipe.lr.peak > 0 ? own->peak / recipe.lr.peak : 1;
    const double from = restart->decoupled_from.value_or(ratio * restart->from);
    own = own->restarted({restart->samples, restart->warmup, from,
                          restart->peak == restart->from ? from : ratio * restart->peak});
  }
  recipe.lr = recipe.lr.restarted(*restart);
  return recipe;
}

// Where the new schedule starts from, and what it rises to.
LrRestart restart_here(const Job& job, const Recipe& earlier, int64_t now) {
  const LrSchedule &wanted = job.recipe.lr, &stored = job.earlier_recipe.value().lr;
  const double before = earlier.lr.at(now);
  if (wanted.end <= double(now) && wanted.decay != Decay::kConstant)
    refuse(
        "the new schedule's decay would end before the present step; raise --train-iters or "
        "--lr-decay-iters");
  // A job file repeats the first rate and warm-up, which a cool-down does not want. After the decay
  // has ended there is nothing to cool down.
  const bool has_lr = job.given.settings.contains("--lr"), has_ended = before <= wanted.min_lr;
  const bool is_new_peak = wanted.peak != stored.peak || (has_lr && has_ended);
  const auto [has_warmup, is_new_warmup] = given_and_changed(job, kWarmupFlags);
  const bool warms = has_warmup && wanted.warmup > 0 && (is_new_warmup || is_new_peak || has_ended);
  const bool is_new_start =
      given_and_changed(job, {"--lr-warmup-init", "--lr-warmup-init-ratio"}).second;
  LrRestart restart{now, warms ? wanted.warmup : 0, is_new_start ? wanted.start : before,
                    warms || is_new_peak ? wanted.peak : before};
  if (earlier.decoupled_lr && !is_new_start) restart.decoupled_from = earlier.decoupled_lr->at(now);
  if (restart.peak == 0 && wanted.peak > 0)
    refuse("the learning rate has reached 0, and would stay there; add --lr or --lr-warmup-iters");
  if (has_lr && restart.peak != wanted.peak) {
    info("--lr {} is the earlier peak, so the rate does not return to it without a new warm-up",
         wanted.peak);
  }
  return restart;
}

}  // namespace

void drop_old_schedule(Job& job) {
  const Settings& given = job.given.settings;
  const RunConfig flags = parse_run_config(given);
  Values dropped;
  if (given.contains("--lr-decay-style") && flags.decay)
    dropped = {"--lr-wsd-decay-iters", "--lr-wsd-decay-samples"};
  if (flags.reschedules)
    dropped.insert(dropped.end(), {"--lr-decay-iters", "--lr-decay-samples", "--lr-decay-tokens"});
  for (const std::string& flag : dropped) {
    if (!given.contains(flag)) job.settings.erase(flag);
  }
}

void count_earlier_batches(const RunConfig& config, const RunState& state, Recipe& recipe) {
  const BatchRamp& batch = recipe.batch;
  const int64_t steps = batch.steps_for(state.consumed_samples);
  if (batch.increment > 0) {
    recipe.iterations = std::max<int64_t>(0, recipe.iterations + state.iteration - steps);
    return;
  }
  const int64_t surplus = state.consumed_samples - state.iteration * batch.full;
  if (surplus == 0) return;
  const bool is_in_steps = config.length.iterations.has_value();
  if (is_in_steps) {
    recipe.samples = std::max(state.consumed_samples, recipe.samples + surplus);
    recipe.weight_decay.length = double(recipe.samples);
  } else {
    const int64_t end = config.length.tokens ? recipe.iterations * batch.full : recipe.samples;
    const int64_t left = std::max<int64_t>(0, end - state.consumed_samples);
    recipe.iterations = state.iteration + (config.epochs && config.epoch.ends_with_a_step
                                               ? ceil_div(left, batch.full)
                                               : left / batch.full);
    recipe.samples =
        std::max(recipe.samples,
                 state.consumed_samples + (recipe.iterations - state.iteration) * batch.full);
  }
  const Duration& decay = config.decay_length;
  if (decay.tokens || decay.samples || !(decay.iterations || is_in_steps)) return;
  for (LrSchedule* lr : {&recipe.lr, recipe.decoupled_lr ? &*recipe.decoupled_lr : nullptr}) {
    if (!lr) continue;
    lr->end += double(surplus);
    if (lr->stable_until) *lr->stable_until += double(surplus);
  }
}

std::optional<LrRestart> reschedule(Job& job) {
  const std::optional<RunState> state = job.earlier_state();
  if (!job.resumes() && state && job.config.reschedules) {
    refuse(
        "--reschedule needs the earlier schedule, which only Megalith's checkpoints hold; first go "
        "on for a step under that run's flags, with --exit-interval 1");
  }
  if (!job.resumes()) return std::nullopt;
  Recipe& recipe = job.recipe;
  const Recipe& stored = job.earlier_recipe.value();
  const LrSchedule wanted = recipe.lr;
  const int64_t now = state.value().updated_samples;
  std::optional<LrRestart> restart = state->lr_restart;
  const Recipe earlier = restarted(stored, restart);
  const bool is_changed = wanted != stored.lr || recipe.decoupled_lr != stored.decoupled_lr;
  const bool is_new_peak = wanted.peak != stored.lr.peak;
  // A new warm-up that would be over already can only mean one from here.
  const bool begins =
      is_changed && now > 0 &&
      (job.config.reschedules || (given_and_changed(job, kWarmupFlags).second &&
                                  wanted.warmup > 0 && wanted.warmup <= double(now)));
  if (begins) {
    restart = restart_here(job, earlier, now);
  } else if (restart && is_new_peak) {
    restart->peak = wanted.peak;
  }
  if (restart && given_and_changed(job, {"--decoupled-lr"}).second) restart->decoupled_from.reset();
  recipe = restarted(recipe, restart);
  if (!is_changed) {
    if (job.config.reschedules && !restart && now > 0)
      info("--reschedule changes nothing, since the schedule's flags are the checkpoint's");
    return restart;
  }

  const int64_t last =
      now + std::max<int64_t>(0, recipe.iterations - state->iteration) * recipe.batch.full;
  const double before = earlier.lr.at(now), after = recipe.lr.at(now);
  info("learning rate: {:.3g} before this resume, {:.3g} now{}, and {:.3g} at the last step",
       before, after,
       begins && restart->warmup > 0 ? fmt::format(", {:.3g} after a new warm-up", restart->peak)
                                     : "",
       recipe.lr.at(last));
  if (const auto& own = recipe.decoupled_lr) {
    info(
        "decoupled learning rate: {:.3g} before this resume, {:.3g} now, and {:.3g} at the last "
        "step",
        earlier.decoupled_lr.value_or(earlier.lr).at(now), own->at(now), own->at(last));
  }
  constexpr double kJump = 1.25;
  if (!begins && !is_new_peak && std::max(before, after) > kJump * std::min(before, after)) {
    warn_of("resume-differs",
            "the learning rate jumps from {:.3g} to {:.3g}, since the new schedule counts from the "
            "old one's start; {}",
            before, after,
            before <= wanted.min_lr ? "--reschedule with --lr-warmup-iters warms up from here"
                                    : "--reschedule begins it at the present step and rate");
  }
  return restart;
}

}  // namespace megalith
