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

constexpr std::string_view kAccuracy = "mean_token_accuracy";

// Fields to follow Megatron's. Supervised fine-tuning adds none.
std::string in_megatrons_line(const Metrics& metrics) {
  std::string fields;
  for (const Metric& metric : metrics) {
    if (!metric.label.empty() && metric.name != kAccuracy)
      fields += fmt::format(" {}: {:.4f} |", metric.label, metric.value);
  }
  return fields;
}

std::string in_brief_line(const Metrics& metrics) {
  std::string fields;
  for (const Metric& metric : metrics) {
    if (metric.label.empty()) continue;
    fields += metric.label.ends_with("accuracy")
                  ? fmt::format(" | {} {:.1f}%", metric.label, 100 * metric.value)
                  : fmt::format(" | {} {:.4g}", metric.label, metric.value);
  }
  return fields;
}

}  // namespace

Reporter::Reporter(const RunConfig& config, const Recipe& recipe, const RunState& start,
                   Flops flops, std::optional<int64_t> epoch_samples)
    : recipe_(recipe),
      flops_(flops),
      log_interval_(config.log_interval),
      epoch_samples_(epoch_samples),
      first_iteration_(start.iteration + 1),
      progress_("training", recipe.iterations, {.terminal_only = true, .start = start.iteration}) {
  if (!config.metrics_file.empty()) metrics_.emplace("--metrics-file", config.metrics_file, start);
  if (!config.tensorboard_folder.empty())
    events_.emplace(config.tensorboard_folder, first_iteration_);
  if (!config.save.empty()) curves_.emplace(fs::path(config.save) / "curves.svg", start.iteration);
}

void Reporter::draw() {
  if (curves_) curves_->write();
  since_drawn_ = {};
}

Metrics Reporter::metrics_of(std::optional<double> accuracy, Metrics own) const {
  if (accuracy && epoch_samples_)
    own.push_back({std::string(kAccuracy), *accuracy, "token accuracy"});
  return own;
}

void Reporter::step(const RunState& state, const StepRecord& record) {
  const StepResult& result = record.result;
  const double speed = double(record.tokens) / record.seconds;
  Metrics metrics = metrics_of(result.accuracy, result.metrics);
  if (epoch_samples_)
    metrics.push_back({"epoch", double(state.consumed_samples) / double(*epoch_samples_)});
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
    for (const Metric& metric : metrics) row[metric.name] = metric.value;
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
    for (const Metric& metric : metrics) events_->add(metric.name, state.iteration, metric.value);
  }

  if (curves_) {
    constexpr double kSecondsBetweenDrawings = 60;
    curves_->add("loss", state.iteration, result.loss);
    curves_->add("learning_rate", state.iteration, record.learning_rate);
    curves_->add("grad_norm", state.iteration, result.grad_norm);
    for (const Metric& metric : metrics) curves_->add(metric.name, state.iteration, metric.value);
    if (since_drawn_.seconds() > kSecondsBetweenDrawings) draw();
  }

  for (size_t i = 0; i < interval_.sums.size(); ++i) metrics[i].value += interval_.sums[i].value;
  interval_ = {interval_.steps + 1,
               interval_.skipped + record.skipped(),
               interval_.samples + record.samples,
               interval_.tokens + record.tokens,
               interval_.loss + result.loss,
               interval_.seconds + record.seconds,
               metrics};
  constexpr double kQuietSeconds = 10;
  const bool due = log_interval_
                       ? state.iteration % *log_interval_ == 0
                       : state.iteration == first_iteration_ || interval_.seconds >= kQuietSeconds;
  if (due || state.iteration == recipe_.iterations) log_interval(state, record);
  progress_.update(state.iteration, recipe_.rollouts
                                        ? fmt::format("reward {:.4g}", result.metrics[0].value)
                                        : fmt::format("loss {:.4f}", result.loss));
}

// Megatron's log line, which shows the next step's learning rate and loss scale, followed by our
// own fields.
void Reporter::log_interval(const RunState& state, const StepRecord& last) {
  Interval done = std::exchange(interval_, {});
  for (Metric& metric : done.sums) metric.value /= double(done.steps);
  const double samples_per_second = double(done.samples) / done.seconds;
  const double speed = double(done.tokens) / done.seconds;
  const double flops = speed * flops_.per_token;
  const double left =
      state.iteration < recipe_.iterations ? double(recipe_.samples - state.consumed_samples) : 0;
  if (is_brief()) {  // GRPO's loss is near 0 whatever it learns.
    return info(
        "step {}/{} | epoch {:.2f}{}{}{} | {} left", state.iteration, recipe_.iterations,
        double(state.consumed_samples) / double(*epoch_samples_),
        recipe_.rollouts ? "" : fmt::format(" | loss {:.4f}", done.loss / double(done.steps)),
        in_brief_line(done.sums),
        done.skipped > 0 ? fmt::format(" | {} skipped", done.skipped) : "",
        human_seconds(left / samples_per_second));
  }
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
      human_seconds(left / samples_per_second), in_megatrons_line(done.sums));
}

void Reporter::evaluation(Split split, const RunState& state, const Evaluation& result) {
  const std::string name = split == Split::kTest ? "test" : "validation";
  Metrics metrics = metrics_of(result.accuracy, result.metrics);
  if (is_brief()) {
    info("{} at step {}{}{}", name, state.iteration,
         recipe_.rollouts ? "" : fmt::format(" | loss {:.4f}", result.loss),
         in_brief_line(metrics));
  } else {
    info(" {} loss at iteration {} | lm loss value: {:.6E} |{} ", name, state.iteration,
         result.loss,
         (result.accuracy ? fmt::format(" lm loss PPL: {:.6E} |", result.perplexity()) : "") +
             in_megatrons_line(metrics));
  }
  constexpr size_t kMostShown = 16;
  Values shown;
  for (const Metric& source : result.loss_by_source) {
    metrics.push_back(source);
    if (shown.size() < kMostShown)
      shown.push_back(fmt::format("{} {:.4f}", source.label, source.value));
  }
  if (!shown.empty())
    info(" {} by source | {} |{}", name, join(shown, " | "),
         shown.size() < result.loss_by_source.size() ? " and more in --metrics-file" : "");
  if (metrics_ && split == Split::kValid) {
    Row row{{"iteration", state.iteration}, {"validation_loss", result.loss}};
    for (const Metric& metric : metrics) row["validation_" + metric.name] = metric.value;
    metrics_->write(row.dump(-1, ' ', false, Row::error_handler_t::replace));
  }
  if (curves_ && split == Split::kValid) {
    curves_->add("validation_loss", state.iteration, result.loss);
    for (const Metric& metric : metrics)
      curves_->add("validation_" + metric.name, state.iteration, metric.value);
  }
  if (!events_) return;
  events_->add("lm loss " + name, state.iteration, result.loss);
  for (const Metric& metric : metrics)
    events_->add(fmt::format("{} {}", metric.name, name), state.iteration, metric.value);
}

}  // namespace megalith
