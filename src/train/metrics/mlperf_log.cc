#include "train/metrics/mlperf_log.h"

#include <cerrno>
#include <nlohmann/json.hpp>

namespace megalith {
namespace {

constexpr std::string_view kPoint = "POINT_IN_TIME", kStart = "INTERVAL_START",
                           kEnd = "INTERVAL_END";
constexpr std::string_view kMark = ":::MLLOG ";

// MLPerf's checker wants one run in a file, and an earlier run's log must not be overwritten.
FileWriter open_log(const fs::path& path) {
  MlperfLog::precheck(path);
  make_folders(path.parent_path());
  return FileWriter(path, FileWriter::Mode::kAppend);
}

}  // namespace

void MlperfLog::precheck(const fs::path& path) {
  if (fs::is_directory(path)) fail_on_file("write", path, EISDIR);
  if (fs::is_regular_file(path) && !fs::is_empty(path) && !path.string().starts_with("/dev/std")) {
    refuse("--mlperf-log {} exists already, and a log holds one run; name a new file",
           path.string());
  }
}

MlperfLog::MlperfLog(const Job& job, const std::string& device)
    : file_(open_log(job.config.mlperf_log)), backdated_(job.started) {
  const Recipe& recipe = job.recipe;
  const LoraSpec& lora = job.model.spec.lora;
  const Json none = Json::object();
  write(kPoint, "cache_clear", false, none);  // That is for the submitter's script to do.
  write(kStart, "init_start", nullptr, none);

  std::map<std::string, std::string> submission = job.config.mlperf_submission;
  submission.insert({{"benchmark", "llama2_70b_lora"},
                     {"org", "unofficial"},
                     {"platform", fmt::format("{} x {}", job.world.size(), device)},
                     {"division", "open"},
                     {"status", "research"}});
  for (const auto& [key, value] : submission) write(kPoint, "submission_" + key, value, none);

  const Json settings = {
      {"seed", recipe.seed},
      {"global_batch_size", recipe.batch.full},
      {"gradient_accumulation_steps", recipe.micro_batches()},
      {"micro_batch_size", recipe.micro_batch},
      {"tensor_parallelism", recipe.layout.tensor},
      {"pipeline_parallelism", recipe.layout.pipeline},
      {"context_parallelism", recipe.layout.context},
      {"train_samples", job.train->samples_per_epoch()},
      {"eval_samples", job.validation_samples},
      {"opt_base_learning_rate", recipe.lr.peak},
      {"opt_learning_rate_training_steps", recipe.iterations},
      {"opt_learning_rate_warmup_factor", recipe.lr.warmup / double(recipe.samples)},
      {"opt_gradient_clip_norm", recipe.adam.max_norm},
      {"opt_adamw_weight_decay", recipe.weight_decay.end},
      {"lora_rank", lora.rank},
      {"lora_alpha", lora.alpha}};
  for (const auto& [key, value] : settings.items()) write(kPoint, key, value, none);
  write(kEnd, "init_stop", nullptr, none);
  write(kStart, "run_start", nullptr, none);
  backdated_.reset();
}

void MlperfLog::write(std::string_view type, std::string_view key, const Json& value,
                      const Json& metadata) {
  using namespace std::chrono;
  const auto time = backdated_.value_or(system_clock::now()).time_since_epoch();
  const Json event = {{"namespace", ""},    {"time_ms", duration_cast<milliseconds>(time).count()},
                      {"event_type", type}, {"key", key},
                      {"value", value},     {"metadata", metadata}};
  file_.write(fmt::format("{}{}\n", kMark, dump_json(event)));
}

void MlperfLog::write_at(std::string_view type, std::string_view key, int64_t samples) {
  write(type, key, nullptr, {{"samples_count", samples}});
}

void MlperfLog::close_block(int64_t samples) {
  if (std::exchange(in_block_, false)) write_at(kEnd, "block_stop", samples);
}

void MlperfLog::before_step(int64_t samples) {
  if (!std::exchange(in_block_, true)) write_at(kStart, "block_start", samples);
}

void MlperfLog::before_evaluation(int64_t samples) {
  close_block(samples);
  write_at(kStart, "eval_start", samples);
}

// The benchmark's "accuracy" is the loss.
void MlperfLog::after_evaluation(int64_t samples, const std::optional<Evaluation>& result) {
  if (result) write(kPoint, "eval_accuracy", result->loss, {{"samples_count", samples}});
  write_at(kEnd, "eval_stop", samples);
}

void MlperfLog::stop(int64_t samples, bool reached_target) {
  close_block(samples);
  write(kEnd, "run_stop", nullptr,
        {{"samples_count", samples}, {"status", reached_target ? "success" : "aborted"}});
}

}  // namespace megalith
