#include "train/resume/reschedule.h"

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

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

void apply(const LrRestart& restart, Recipe& recipe) {
  if (auto& own = recipe.decoupled_lr) {
    const double ratio = recipe.lr.peak > 0 ? own->peak / recipe.lr.peak : 1;
    own = own->restarted(
        {restart.samples, restart.warmup, ratio * restart.from, ratio * restart.peak});
  }
  recipe.lr = recipe.lr.restarted(restart);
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

std::optional<LrRestart> reschedule(Job& job) {
  const std::optional<RunState> state = job.earlier_state();
  if (!job.resumes() && state && job.config.reschedules) {
    refuse(
        "--reschedule needs the earlier schedule, which only Megalith's checkpoints hold; first go "
        "on for a step under that run's flags, with --exit-interval 1");
  }
  if (!job.resumes()) return std::nullopt;
  Recipe& recipe = job.recipe;
  const LrSchedule wanted = recipe.lr, stored = job.earlier_recipe.value().lr;
  const int64_t now = state.value().updated_samples;
  std::optional<LrRestart> restart = state->lr_restart;
  const double before = (restart ? stored.restarted(*restart) : stored).at(now);

  const auto [has_warmup, is_new_warmup] = given_and_changed(
      job,
      {"--lr-warmup-iters", "--lr-warmup-samples", "--lr-warmup-tokens", "--lr-warmup-fraction"});
  const bool is_new_peak = wanted.peak != stored.peak;
  // A new warm-up that would be over already can only mean one from here.
  const bool begins = wanted != stored && now > 0 &&
                      (job.config.reschedules ||
                       (is_new_warmup && wanted.warmup > 0 && wanted.warmup <= double(now)));
  if (begins) {
    // A job file repeats the first warm-up, which a cool-down does not want.
    const bool warms = has_warmup && wanted.warmup > 0 &&
                       (is_new_warmup || is_new_peak || before <= wanted.min_lr);
    const bool is_new_start =
        given_and_changed(job, {"--lr-warmup-init", "--lr-warmup-init-ratio"}).second;
    restart = {now, warms ? wanted.warmup : 0, is_new_start ? wanted.start : before,
               warms || is_new_peak ? wanted.peak : before};
    if (wanted.end <= double(now) && wanted.decay != Decay::kConstant)
      refuse(
          "the new schedule's decay would end before the present step; raise --train-iters or "
          "--lr-decay-iters");
  } else if (restart && is_new_peak) {
    restart->peak = wanted.peak;
  }
  if (restart) apply(*restart, recipe);
  if (wanted == stored) return restart;

  const double after = recipe.lr.at(now);
  info("learning rate: {:.3g} before this resume, {:.3g} now{}, and {:.3g} at the last step",
       before, after,
       begins && restart->warmup > 0 ? fmt::format(", {:.3g} after a new warm-up", restart->peak)
                                     : "",
       recipe.lr.at(now + std::max<int64_t>(0, recipe.iterations - state->iteration) *
                              recipe.batch.full));
  constexpr double kJump = 1.25;
  if (!begins && !is_new_peak && std::max(before, after) > kJump * std::min(before, after)) {
    warn_of("resume-differs",
            "the learning rate jumps from {:.3g} to {:.3g}, since the new schedule counts from the "
            "old one's start; --reschedule begins it at the present step and rate",
            before, after);
  }
  return restart;
}

}  // namespace megalith
