#include "eval/eval.h"

#include "base/log.h"
#include "base/strings.h"
#include "config/run_config.h"
#include "data/data_kind.h"
#include "eval/answers.h"
#include "eval/likelihood.h"
#include "eval/loss.h"

namespace megalith {
namespace {

// Reads the data with the settings of the run that tuned the model, unless flags override them.
void follow_run(DataConfig& data, const Checkpoint& checkpoint) {
  if (!checkpoint.manifest()) return;
  const Settings stored = upgraded_settings(checkpoint.manifest()->settings);
  const auto value = [&](const char* flag) {
    return stored.contains(flag) ? join(stored.at(flag), " ") : "";
  };
  if (value("--data-kind") != "examples" || data.kind == DataKind::kDocuments) return;
  if (!preview_data(data).only_rows) return;
  Values taken;
  if (!std::exchange(data.kind, DataKind::kExamples)) taken.emplace_back("--data-kind examples");
  ExampleRules& rules = data.examples;
  // A template that the run named was saved in the checkpoint's tokenizer.
  if (rules.chat_template.empty() && value("--chat-template") == "none")
    taken.push_back("--chat-template " + (rules.chat_template = "none"));
  if (stored.contains("--train-on-prompt") && !std::exchange(rules.train_on_prompt, true))
    taken.emplace_back("--train-on-prompt");

  const auto follow = [&](const char* flag, std::string& own) {
    if (own.empty() && stored.contains(flag)) taken.push_back(spelt(flag, {own = value(flag)}));
  };
  follow("--chat-template-date", rules.template_date);
  if (rules.chat_template != "none") follow("--chat-template-kwargs", rules.template_variables);
  if (rules.ignored_fields.empty() && stored.contains("--ignore-fields"))
    taken.push_back(spelt("--ignore-fields", rules.ignored_fields = stored.at("--ignore-fields")));
  // The same --split must hold out the same rows.
  if (!rules.holdout && value("--holdout") == "tail") {
    rules.holdout = Holdout::kTail;
    taken.emplace_back("--holdout tail");
  }

  DataConfig keyed = data;
  keyed.examples.prompt_key = value("--prompt-key");
  keyed.examples.completion_key = value("--completion-key");
  keyed.examples.messages_key = value("--messages-key");
  if (rules.prompt_key.empty() && rules.completion_key.empty() && rules.messages_key.empty() &&
      preview_data(keyed).has_answers) {
    follow("--prompt-key", rules.prompt_key);
    follow("--completion-key", rules.completion_key);
    follow("--messages-key", rules.messages_key);
  }
  if (!taken.empty()) info("from the checkpoint: {}", join(taken, " "));
}

// The second model counts the same tokens of the same rows as the first, in its own chat format.
void take_template_settings(DataConfig given, const Checkpoint& checkpoint, ExampleRules& rules) {
  follow_run(given, checkpoint);
  rules.chat_template = given.examples.chat_template;
  rules.template_variables = given.examples.template_variables;
  rules.template_date = given.examples.template_date;
}

void check_task_flags(const EvalConfig& config, const Settings& typed, bool by_rows) {
  const bool generates = config.task == EvalTask::kGeneration;
  if (generates == config.rewards.rewards.empty())
    refuse("--task generation and --reward go together; give both, or neither");
  if (by_rows && config.iterations)
    refuse("--eval-iters counts packed batches, and here each row is scored alone; use --max-rows");
  Values unused;
  const auto unless = [&](bool applies, std::string_view flags) {
    for (const std::string& flag : words_of(flags)) {
      if (!applies && typed.contains(flag)) unused.push_back(flag);
    }
  };
  unless(generates,
         "--max-new-tokens --temperature --seed --stop --reward-weights --reward-timeout");
  unless(config.task == EvalTask::kMultipleChoice, "--show-choices");
  unless(by_rows, "--batch-size");
  unless(!by_rows, "--micro-batch-size --long-examples --no-packing");
  if (!unused.empty()) info("no effect here: {}", join(unused, ", "));
}

ModelScores mean_loss(const EvalConfig& config, const Checkpoint& checkpoint, Backend& backend) {
  const Evaluation result = evaluate_loss(config, checkpoint, backend);
  ModelScores scores{
      .model = config.load,
      .totals = {
          {"loss", result.loss}, {"perplexity", result.perplexity()}, {"tokens", result.tokens}}};
  if (!result.compression_by_layer.empty()) {
    scores.totals["cache_compression"] = result.compression;
    scores.totals["cache_compression_by_layer"] = result.compression_by_layer;
  }
  return scores;
}

ModelScores score_by_rows(const ScoredModel& model, std::span<const EvalRow> rows) {
  switch (model.config.task.value()) {
    case EvalTask::kLoss:
      return score_likelihoods(model, rows);
    case EvalTask::kMultipleChoice:
      return score_choices(model, rows);
    case EvalTask::kPreference:
      return score_preferences(model, rows);
    default:
      return score_answers(model);
  }
}

// It is opened before the work, so that a path that cannot be written wastes none.
void open_scores_file(const fs::path& path, std::optional<AtomicFile>& file) {
  if (fs::exists(path) && !fs::is_regular_file(path))
    refuse("--scores-file {} is not a plain file; name a new file", path.string());
  if (fs::exists(path) && !fs::is_empty(path) && !peek_file(path).starts_with("{\"place\":"))
    refuse("--scores-file {} holds something other than scores; name a new file", path.string());
  before_start([&] {
    make_folders(path.parent_path());
    file.emplace(path);
  });
}

}  // namespace

std::vector<ModelScores> evaluate_models(EvalConfig config, const Settings& typed,
                                         Backend& backend) {
  // With no --split, all of --data-path counts.
  if (config.data.split.empty() && !config.data.paths.empty()) config.data.split = "0,1,0";
  std::vector<std::pair<std::string, Checkpoint>> models;
  models.emplace_back(config.load, Checkpoint(config.load, HubFiles::kModel, config.base_model));
  if (!config.compare.empty()) models.emplace_back(config.compare, Checkpoint(config.compare));
  const DataConfig given = config.data;
  follow_run(config.data, models[0].second);
  if (!config.task) config.task = detect_task(config);
  const bool by_rows =
      config.task != EvalTask::kLoss || !config.scores_file.empty() || config.max_rows;
  check_task_flags(config, typed, by_rows);
  std::optional<AtomicFile> file;
  if (!config.scores_file.empty()) open_scores_file(config.scores_file, file);

  std::vector<EvalRow> rows;
  std::vector<ModelScores> scores;
  for (const auto& [name, checkpoint] : models) {
    info("model: {}: {}", checkpoint.folder().string(), describe(checkpoint.config().spec));
    config.load = name;
    if (!scores.empty()) take_template_settings(given, checkpoint, config.data.examples);
    if (!by_rows) {
      scores.push_back(mean_loss(config, checkpoint, backend));
      continue;
    }
    const ScoredModel model(config, checkpoint, backend);
    if (scores.empty() && config.task != EvalTask::kGeneration) rows = read_eval_rows(model);
    scores.push_back(score_by_rows(model, rows));
  }
  if (scores.front().rows.size() != scores.back().rows.size())
    fail("the data changed between the two models; give a file that stays the same");
  if (scores.front().totals.value("tokens", 0L) != scores.back().totals.value("tokens", 0L))
    warn_of("doubtful-setting",
            "the two models count different tokens, so their losses cannot be compared");
  for (size_t row = 0; file && row < scores[0].rows.size(); ++row)
    file->write(row_line(scores, row));
  if (file) file->commit();
  return scores;
}

}  // namespace megalith
