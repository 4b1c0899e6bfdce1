#include <nlohmann/json.hpp>
#include <numeric>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "plan/report.h"
#include "train/job/micro_batch.h"

namespace megalith {
namespace {

constexpr int64_t kMostRanks = 1 << 20;

class PlanCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    table.begin_group("Plan");
    table.add("--world-size", ranks_, {1, kMostRanks},
              "Ranks to plan for (default those that the launch flags or the layout ask for)");
    table.add_custom(
        "--device-memory", Flag::Arity::kOne, "SIZE",
        "List the layouts that fit in this much, such as 80GiB",
        [this](const Values& values) { device_bytes_ = byte_value("--device-memory", values[0]); });
    add_train_flags(table, config_);
  }

  int run(const Settings& given) override {
    const int ranks =
        ranks_ ? int(*ranks_) : ranks_asked_for(parse_run_config(resolve(given, 0).settings));
    const Settings resolved = resolve(given, ranks).settings;
    config_ = parse_run_config(resolved);
    // If no layout was given, the best is shown. The default layout might not even divide the
    // batch.
    const bool chooses =
        device_bytes_ && config_.layout == LayoutFlags() && !given.contains("--deepspeed");
    Settings settings = given;
    for (const char* flag : {"--global-batch-size", "--micro-batch-size"}) {
      if (chooses && resolved.contains(flag)) settings[flag] = resolved.at(flag);
    }
    DryWorld world({0, chooses ? 1 : ranks});
    const Job job(settings, world, Job::Purpose::kPlan);
    Recipe recipe = job.recipe;
    const MemoryPlanInput plan_input = job.plan_input().with(recipe);  // Follows changes to it.

    Target target{.bytes = device_bytes_.value_or(INT64_MAX)};
    if (config_.common.device != Device::kCpu) target.gpu = config_.common.gpu;
    std::optional<Fit> fit;
    if (device_bytes_) {
      fit = {*device_bytes_};
      // A batch size that every layout can divide. Fine-tuning chooses its own.
      if (!config_.global_batch && !job.resumes() && !given.contains("--neox-config")) {
        recipe.batch.full =
            job.settings.contains("--global-batch-size")
                ? round_up(recipe.batch.full,
                           std::lcm(int64_t{ranks}, recipe.rollouts ? recipe.rollouts->group : 1))
                : recipe.micro_batch * ranks;
      }
      Search search{.ranks = ranks,
                    .target = target,
                    .may_lower_micro_batch = !config_.micro_batch,
                    .states_global_batch = !given.contains("--global-batch-size")};
      if (target.gpu && leaves_micro_batch_open(job)) {
        search.micro_batch_on = [&](const MemoryPlanInput& candidate, int rank) {
          return fitting_micro_batch(job, candidate, rank, target.bytes);
        };
      }
      fit->candidates = search_layouts(plan_input, search);
      if (given.contains("--deepspeed"))
        info("under --deepspeed, a layout's ZeRO stage goes in the JSON");
      if (chooses && fit->candidates.empty()) {
        refuse_layout(fmt::format(
            "no layout of {} ranks can share --global-batch-size {} in micro-batches of {}; use "
            "--global-batch-size {}",
            ranks, recipe.batch.full, recipe.micro_batch,
            round_up(recipe.batch.full, recipe.micro_batch * ranks)));
      }
      recipe = chooses ? fit->candidates[0].recipe : job.recipe;
      if (!chooses) recipe.micro_batch = micro_batch_of_run(plan_input, search);
    }
    const Plan plan = make_plan(plan_input, target);
    print_result(config_.common.json ? dump_json(plan_json(plan, fit)) + "\n"
                                     : plan_text(job.model.spec, plan, fit));
    return 0;
  }

 private:
  RunConfig config_;
  std::optional<int64_t> ranks_, device_bytes_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace megalith
