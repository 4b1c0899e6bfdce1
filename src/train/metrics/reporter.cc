#include "train/metrics/reporter.h"

#include <fmt/chrono.h>

#include <ctime>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

using Row = nlohmann::ordered_json;

std::tm local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  return parts;
}

// Under TRL's names.
std::vector<std::pair<std::string, double>> named(const std::optional<Rewards>& rewards) {
  if (!rewards) return {};
  return {{"rewards/chosen", rewards->chosen},
          {"rewards/rejected", rewards->rejected},
          {"rewards/margins", rewards->margin()},
          {"rewards/accuracies", rewards->accuracy}};
}

std::string in_log(const std::optional<Rewards>& rewards) {
  return rewards ? fmt::format(" reward margin: {:.4f} | reward accuracy: {:.3f} |",
                               rewards->margin(), rewards->accuracy)
                 : "";
}

}  // namespace

Reporter::Reporter(const RunConfig& config, const Recipe& recipe, const RunState& start,
                   Flops flops)
    : recipe_(recipe),
      flops_(flops),
      log_interval_(config.log_interval),
      first_iteration_(start.iteration + 1),
      progress_("training", recipe.iterations, {.terminal_only = true, .start = start.iteration}) {
  if (!config.metrics_file.empty()) metrics_.emplace(config.metrics_file, start);
  if (!config.tensorboard_folder.empty())
    events_.emplace(config.tensorboard_folder, first_iteration_);
}

void Reporter::step(const RunState& state, const StepRecord& record) {
  const StepResult& result = record.result;
  const double speed = double(record.samples * recipe_.sequence_length) / record.seconds;
  if (metrics_) {
    Row row = {{"iteration", state.iteration},
               {"loss", result.loss},
               {"grad_norm", result.grad_norm},  // null if the step was skipped
               {"learning_rate", record.learning_rate},
               {"seconds", record.seconds},
               {"tokens_per_second", speed},
               {"consumed_samples", state.consumed_samples},
               {"loss_scale", record.loss_scale},
               {"skipped", record.skipped()}};
    for (const auto& [name, value] : named(result.rewards)) row[name] = value;
    metrics_->write(row.dump());
  }
  if (events_) {  // Megatron's tags.
    events_->add("lm loss", state.iteration, result.loss);
    events_->add("learning-rate", state.iteration, record.learning_rate);
    events_->add("batch-size", state.iteration, double(record.samples));
    events_->add("loss-scale", state.iteration, record.loss_scale);
    events_->add("iteration-time", state.iteration, record.seconds);
    events_->add("tokens-per-second", state.iteration, speed);
    if (!record.skipped()) events_->add("grad-norm", state.iteration, result.grad_norm);
    for (const auto& [name, value] : named(result.rewards))
      events_->add(name, state.iteration, value);
  }

  interval_ = {interval_.steps + 1, interval_.skipped + record.skipped(),
               interval_.samples + record.samples, interval_.loss + result.loss,
               interval_.seconds + record.seconds};
  constexpr double kQuietSeconds = 10;
  const bool due = log_interval_
                       ? state.iteration % *log_interval_ == 0
                       : state.iteration == first_iteration_ || interval_.seconds >= kQuietSeconds;
  if (due || state.iteration == recipe_.iterations) log_interval(state, record);
  progress_.update(state.iteration, fmt::format("loss {:.4f}", result.loss));
}

// Megatron's log line, which shows the next step's learning rate and loss scale, followed by our
// own fields.
void Reporter::log_interval(const RunState& state, const StepRecord& last) {
  const Interval done = std::exchange(interval_, {});
  const double samples_per_second = double(done.samples) / done.seconds;
  const double speed = samples_per_second * double(recipe_.sequence_length);
  const double flops = speed * flops_.per_token;
  const double left =
      state.iteration < recipe_.iterations ? double(recipe_.samples - state.consumed_samples) : 0;
  info(
      " [{:%F %T}] iteration {:8}/{:8} | consumed samples: {:12} | elapsed time per iteration "
      "(ms): {:.1f} | learning rate: {:.6E} | global batch size: {:5} | lm loss: {:.6E} | loss "
      "scale: {:.1f} |{} number of skipped iterations: {:3} | number of nan iterations:   0 | "
      "tokens per second: {:.0f} | TFLOP/s: {:.3f} |{} time left: {} |{}",
      local_time(), state.iteration, recipe_.iterations, state.consumed_samples,
      1000 * done.seconds / double(done.steps), recipe_.lr.at(state.updated_samples), last.samples,
      done.loss / double(done.steps), state.loss_scale.value,
      last.skipped() ? "" : fmt::format(" grad norm: {:.3f} |", last.result.grad_norm),
      done.skipped, speed, flops / 1e12,
      flops_.peak > 0 ? fmt::format(" MFU: {:.1f}% |", 100 * flops / (flops_.peak * flops_.ranks))
                      : "",
      human_seconds(left / samples_per_second), in_log(last.result.rewards));
}

void Reporter::evaluation(Split split, const RunState& state, const Evaluation& result) {
  const std::string name = split == Split::kTest ? "test" : "validation";
  info(" {} loss at iteration {} | lm loss value: {:.6E} | {} ", name, state.iteration, result.loss,
       result.rewards ? in_log(result.rewards).substr(1)
                      : fmt::format("lm loss PPL: {:.6E} |", result.perplexity()));
  if (metrics_ && split == Split::kValid) {
    Row row{{"iteration", state.iteration}, {"validation_loss", result.loss}};
    for (const auto& [metric, value] : named(result.rewards)) row["validation_" + metric] = value;
    metrics_->write(row.dump());
  }
  if (!events_) return;
  events_->add("lm loss " + name, state.iteration, result.loss);
  for (const auto& [metric, value] : named(result.rewards))
    events_->add(fmt::format("{} {}", metric, name), state.iteration, value);
}

}  // namespace megalith
