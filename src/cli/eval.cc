#include "eval/eval.h"

#include "base/log.h"
#include "cli/command.h"
#include "cli/inference_flags.h"
#include "config/job_file.h"

namespace megalith {
namespace {

class EvalCommand final : public Command {
 public:
  void declare(FlagTable& table) override {
    table.begin_group("Evaluation");
    table.add("--load", "MODEL", config_.load, "A checkpoint, or a Hugging Face folder or name");
    add_base_model_flags(table, config_.base_model);
    table.add("--compare", "MODEL", config_.compare,
              "Score this one too, and show the two side by side");
    table.add_choice<std::optional<EvalTask>, EvalTask>(
        "--task", config_.task,
        {{"loss", EvalTask::kLoss},
         {"multiple-choice", EvalTask::kMultipleChoice},
         {"preference", EvalTask::kPreference},
         {"generation", EvalTask::kGeneration}},
        "(default by --reward and the rows' fields)");
    table.add("--scores-file", "FILE", config_.scores_file,
              "A line of JSON for each row, with its scores");
    table.add("--max-rows", config_.max_rows, kPositive,
              "Score only this many rows, evenly spread");
    table.add("--show-choices", config_.shows_choices,
              "List a question's choices in its prompt, and score their letters");
    table.add("--batch-size", config_.batch_size, {1, 4096},
              "Sequences at once, where rows are scored alone");
    table.add("--seq-length", config_.sequence_length, kSize,
              "Tokens in a window (default the model's context, up to 1024; from the examples)");
    table.add("--micro-batch-size", config_.micro_batch, kSize,
              "Windows in a pass (default about 2048 tokens)");
    table.add("--eval-iters", config_.iterations, kPositive, "Stop after this many passes");
    table.begin_group("Generated answers");
    add_reward_flags(table, config_.rewards);
    table.add("--max-new-tokens", config_.max_new_tokens, kSize, "Stop after this many");
    table.add("--temperature", config_.sampling.temperature, {}, "0 is greedy");
    table.add("--seed", config_.seed, {0, 0xFFFFFFFF}, "Seeds the sampling");
    add_stop_flag(table, config_.stops);
    add_data_flags(table, config_.data);
    add_dmc_flags(table, config_.dmc);
    add_tokenizer_flags(table, config_.tokenizer);
    add_precision_flags(table, config_.precision);
    add_common_flags(table, config_.common);
    add_gpu_flags(table, config_.common.gpu);
    add_job_file_flag(table);
  }

  int run(const Settings& typed) override {
    if (config_.load.empty()) refuse("there is no model to evaluate; add --load MODEL");
    const auto backend = config_.common.open();
    const std::vector<ModelScores> scores = evaluate_models(config_, typed, *backend);
    print_result(config_.common.json ? scores_json(scores).dump() + "\n" : scores_text(scores));
    return 0;
  }

 private:
  EvalConfig config_;
};

}  // namespace

std::unique_ptr<Command> make_eval_command() { return std::make_unique<EvalCommand>(); }

}  // namespace megalith
