#include "train/resume/dmc_setup.h"

#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/dmc.h"

namespace megalith {
namespace {

// The first stage ends by clearing rows, which must happen exactly once. The stages are in steps,
// so the run's length must be too if its batch is to change.
void require_same_stages(const Job& job) {
  const RunConfig before = parse_run_config(job.earlier_settings);
  if (!before.dmc.retrofit) return;
  const std::string first = before.dmc.stage_steps.substr(0, before.dmc.stage_steps.find(',') + 1);
  if (!job.config.dmc.stage_steps.starts_with(first))
    refuse("the first stage of a run that goes on keeps its length; give --dmc-stage-iters {}N",
           first);
  if (job.config.global_batch != before.global_batch && !job.config.length.iterations)
    refuse(
        "another --global-batch-size would move this retrofit's end, and not its stages; give its "
        "length as --train-iters too");
}

bool adapts(const Job& job) {
  return job.config.lora.rank || (job.source && job.source->config().spec.lora);
}

void follow_on(Job& job, const Checkpoint& source) {
  const DmcTrainingFlags& flags = job.config.dmc;
  const std::string name = source.folder().string();
  const bool is_trained = was_trained_for_dmc(source), is_faded = has_had_dmc_stage_one(source);
  const bool is_new = !job.takes_over_a_run();
  // NVIDIA's script names no flag for its second stage.
  if (is_faded && is_new && !flags.any() && !flags.off && !adapts(job)) {
    info(
        "{} comes from DMC's first stage, so this run is the second; --no-dmc trains it as a plain "
        "model",
        name);
  } else if (is_trained && adapts(job) && !flags.any()) {
    info("{} was trained for DMC, so its adapter is too", name);
    job.assume("--dmc-finetune", {}, name);
  } else if (!flags.any()) {
    if (is_trained && !is_new && job.opens_data()) {
      refuse(
          "{} was trained for Dynamic Memory Compression, and would go on without it; give its "
          "--dmc- flags again, or add --finetune to train its weights as a plain model",
          name);
    }
    return warn_of_dmc(source,
                       "and training treats it as a plain model; --dmc-finetune keeps the "
                       "compression, except under DPO and GRPO, which belong before the retrofit");
  }

  const bool fades = flags.retrofit || flags.is_stage_one;
  if (fades && is_trained)
    refuse(
        "{} has been trained for DMC, and the first stage would undo that; use --dmc-finetune with "
        "--dmc-cr",
        name);
  if (!fades && !is_trained && !is_faded) {
    warn_of("doubtful-setting",
            "nothing shows that {} has finished DMC's first stage, without which it will merge at "
            "random; --dmc-retrofit runs all three",
            name);
  }
  for (const auto& [argument, value] : dmc_arguments(source)) {
    std::string flag = "--" + argument;
    std::ranges::replace(flag, '_', '-');
    if (flag != "--dmc-is-stage-one" && !(flags.retrofit && flag == "--dmc-cr"))
      job.assume(flag, {value}, name);
  }
  if (!flags.any()) job.assume("--dmc-cr", {fmt::format("{}", DmcRecipe().ratio)}, name);
}

}  // namespace

bool starts_a_dmc_stage(const Job& job) {
  const DmcTrainingFlags& now = job.config.dmc;
  if (!now.any() || !job.source) return false;
  if (!job.source->manifest()) return now.retrofit || dmc_arguments(*job.source).empty();
  Settings stored = job.source->manifest()->settings;
  std::erase_if(stored, [](const auto& entry) { return !entry.first.starts_with("--dmc-"); });
  const DmcTrainingFlags before = parse_run_config(stored).dmc;
  return !before.any() || (now.retrofit && !before.retrofit) ||
         (now.is_stage_one && !before.is_stage_one) ||
         (now.is_stage_three && !before.is_stage_three) ||
         ((before.is_stage_one || before.retrofit) && !now.is_stage_one && !now.retrofit &&
          now.ratio);
}

void set_up_dmc(Job& job) {
  if (job.resumes()) return require_same_stages(job);
  if (job.source) follow_on(job, *job.source);
  const DmcTrainingFlags& flags = job.config.dmc;
  if (!flags.any() || adapts(job)) return;
  const bool decays = flags.retrofit || flags.is_stage_three;
  const std::pair<const char*, const char*> recipe[] = {{"--lr-decay-style", "cosine"},
                                                        {"--min-lr-ratio", decays ? "0.1" : "1"},
                                                        {"--adam-beta2", "0.95"},
                                                        {"--weight-decay", "0.1"}};
  for (const auto& [flag, value] : recipe) job.assume(flag, {value}, "the recipe for DMC");
}

}  // namespace megalith
