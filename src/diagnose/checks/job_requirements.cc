#include "diagnose/checks/job_requirements.h"

#include "base/strings.h"
#include "plan/planner.h"
#include "train/job/disk_forecast.h"
#include "train/job/start_checks.h"

namespace megalith {
namespace {

void add_paths(const RunConfig& config, JobRequirements& needs) {
  needs.save = config.save;
  for (const std::string& path : {config.metrics_file, config.tensorboard_folder, config.mlperf_log,
                                  config.profile.file, config.data.cache_folder}) {
    if (!path.empty()) needs.outputs.emplace_back(path);
  }
  // A profile is written beside its path and then renamed, so its folder must take a new file.
  if (std::error_code unseen; fs::is_regular_file(config.profile.file, unseen))
    needs.outputs.push_back(fs::absolute(config.profile.file).parent_path());
  const DataConfig& data = config.data;
  for (const Values* list : {&data.paths, &data.train_paths, &data.valid_paths, &data.test_paths}) {
    if (list->empty()) continue;
    std::ranges::copy(parse_paths("--data-path", *list).paths, std::back_inserter(needs.inputs));
  }
}

void add_plan(const Job& job, bool has_gpus, JobRequirements& needs) {
  MemoryPlanInput input = job.plan_input();
  input.saves_in_background = false;  // A run goes without that if it must.
  needs.host_bytes = job.order_bytes.to_build;
  for (const RankPlan& stage : make_plan(input, {}).stages) {
    const MemoryPlan& memory = stage.memory;
    needs.host_bytes =
        std::max(needs.host_bytes, needs.ranks * (has_gpus ? memory.host : memory.total()));
    needs.gpu_bytes = std::max(needs.gpu_bytes, has_gpus ? memory.device() : 0);
  }
  if (!job.opens_data() && !job.config.save.empty()) require_disk_space_for_checkpoints(job);
}

}  // namespace

OpenedParts add_job_needs(const Settings& given, bool has_gpus, JobRequirements& needs) {
  const int ranks = needs.ranks * needs.nodes;
  const RunConfig config = parse_run_config(resolve(given, ranks).settings);
  check_restarts(config);
  add_paths(config, needs);

  DryWorld world({0, ranks});
  using enum Job::Purpose;
  for (const auto& [purpose, opened] : {std::pair(kCheck, OpenedParts::kAll),
                                        {kDryRun, OpenedParts::kData},
                                        {kPlan, OpenedParts::kModel}}) {
    try {
      const Job job(given, world, purpose);
      if (job.opens_data()) needs.inputs.clear();  // It has read them, whatever they are called.
      add_plan(job, has_gpus, needs);
      if (job.needs_weights()) precheck_start(job);
      return opened;
    } catch (const Error& error) {
      if (!contains(error.what(), "HF_HUB_OFFLINE")) throw;
    }
  }
  return OpenedParts::kNothing;
}

}  // namespace megalith
