// What a run tells its user: log lines, a progress bar, --metrics-file, TensorBoard and curves.
#pragma once

#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/native/manifest.h"
#include "config/recipe.h"
#include "formats/tensorboard.h"
#include "train/evaluate.h"
#include "train/metrics/curves.h"
#include "train/metrics/metrics_file.h"

namespace megalith {

struct StepRecord {
  StepResult result;
  int64_t samples = 0;
  double learning_rate = 0, loss_scale = 1;  // The values that this step used.
  double seconds = 0;
  int64_t tokens = 0;  // In its samples.

  bool skipped() const { return !std::isfinite(result.grad_norm); }
};

struct Flops {
  double per_token = 0;
  double peak = 0;  // One device's peak FLOP/s; 0 if unknown.
  int ranks = 1;
};

// Writes each step's and each evaluation's metrics to all of those outputs.
class Reporter {
 public:
  // `epoch_samples` is given for fine-tuning, whose terminal gets a short line in place of
  // Megatron's.
  Reporter(const RunConfig& config, const Recipe& recipe, const RunState& start, Flops flops,
           std::optional<int64_t> epoch_samples = {});

  // `state` is the one after the step.
  void step(const RunState& state, const StepRecord& record);
  void evaluation(Split split, const RunState& state, const Evaluation& result);
  // It also happens by itself, every so often.
  void draw();

 private:
  struct Interval {
    int64_t steps = 0, skipped = 0, samples = 0, tokens = 0;
    double loss = 0, seconds = 0;
    Metrics sums;
  };
  bool is_brief() const { return epoch_samples_ && log_is_terminal(); }
  Metrics metrics_of(std::optional<double> accuracy, Metrics own) const;
  void log_interval(const RunState& state, const StepRecord& last);

  const Recipe& recipe_;
  Flops flops_;
  std::optional<int64_t> log_interval_, epoch_samples_;
  int64_t first_iteration_;
  std::optional<MetricsFile> metrics_;
  std::optional<EventWriter> events_;
  std::optional<Curves> curves_;
  Stopwatch since_drawn_;
  Progress progress_;
  Interval interval_;
};

}  // namespace megalith
