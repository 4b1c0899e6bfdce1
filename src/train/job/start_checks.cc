#include "train/job/start_checks.h"

#include <numeric>

#include "train/metrics/metrics_file.h"
#include "train/metrics/mlperf_log.h"
#include "train/metrics/profiler.h"

namespace megalith {

void check_restarts(const RunConfig& config) {
  if (config.launch.fewest_nodes && (!config.global_batch || config.save.empty()))
    refuse(
        "--nnodes MIN:MAX goes on from a checkpoint at the same batch; give --save and "
        "--global-batch-size");
  if (config.launch.max_restarts == 0) return;
  if (config.save.empty())
    refuse("--max-restarts goes on from the last checkpoint; add --save DIR");
  if (config.skip_saving_optimizer)
    refuse("--max-restarts needs the optimizer's state; leave --no-save-optim out");
  if (!config.mlperf_log.empty())
    refuse("an MLPerf log holds one unbroken run; leave --max-restarts out");
}

bool can_share(const RunConfig& config, int ranks) {
  const int64_t copy = config.layout.tensor * config.layout.pipeline;
  int64_t unit = config.global_batch.value();
  for (size_t i = 0; i + 1 < config.batch_ramp.size(); ++i)
    unit = std::gcd(unit, integer_value("--rampup-batch-size", config.batch_ramp[i], kPositive));
  return ranks % copy == 0 && unit % (ranks / copy) == 0;
}

void precheck_start(const Job& job) {
  if (job.source) {
    const ParamTable table = table_of(job.model.spec);
    if (job.resumes() && !job.config.skip_loading_optimizer)
      job.source->optimizer_state(job.model.spec, table);
    job.source->weights(table);
  }
  const RunConfig& config = job.config;
  Profiler::precheck(config, job.earlier_state().value_or(RunState()).iteration,
                     job.recipe.iterations);
  if (!config.mlperf_log.empty()) MlperfLog::precheck(config.mlperf_log);
  if (!config.metrics_file.empty()) MetricsFile::precheck("--metrics-file", config.metrics_file);
  if (job.recipe.rollouts && !config.grpo.completions_file.empty())
    MetricsFile::precheck("--log-completions", config.grpo.completions_file);
  // A path that exists already must be a folder.
  if (fs::exists(fs::symlink_status(config.tensorboard_folder)))
    make_folders(config.tensorboard_folder);
}

}  // namespace megalith
