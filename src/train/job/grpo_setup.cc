#include "train/job/grpo_setup.h"

#include <numeric>

#include "base/log.h"
#include "base/strings.h"
#include "data/examples/best_fit.h"
#include "infer/reward.h"

namespace megalith {

GrpoSetup::GrpoSetup(Job& job, Assume assume)
    : job_(job), assume_(std::move(assume)), rewards_(job.config.grpo.reward_specs()) {
  const RunConfig& config = job.config;
  const ExampleRules& rules = config.data.examples;
  if (!job.source && job.opens_data())
    refuse("--objective grpo tunes a trained model; add --load MODEL");
  for (const auto& [flag, is_given] :
       {std::pair("--data-kind documents", config.data.kind != DataKind::kExamples),
        {"--train-on-prompt", rules.train_on_prompt},
        {"--no-packing", rules.no_packing},
        {"--examples-version 1", rules.version == 1},
        {"--mlperf-log", !config.mlperf_log.empty()},
        {"--long-examples truncate", rules.long_examples == LongExamples::kTruncate}}) {
    if (is_given) refuse("{} does not go with --objective grpo; leave it out", flag);
  }
  if (const auto earlier = job.earlier_settings.find("--num-generations");
      earlier != job.earlier_settings.end() &&
      !same_values(earlier->second, {std::to_string(config.grpo.num_generations)})) {
    refuse(
        "{} has {}, and another would repeat some prompts and skip others; leave the flag out, or "
        "add --finetune to start a new run",
        job.source->folder().string(), spelt(earlier->first, earlier->second));
  }
  if (job.opens_data()) check_rewards();
  if (!config.grpo.completions_file.empty() && config.grpo.completions_file == config.metrics_file)
    refuse("--log-completions and --metrics-file name one file; give each its own");

  // As in TRL, each rank has eight completions unless a group needs more.
  const int64_t ranks = job.world.size(), each = config.micro_batch.value_or(1);
  assume_(
      "--global-batch-size",
      {std::to_string(round_up(8 * ranks, std::lcm(config.grpo.num_generations, ranks * each)))});
  if (!config.start_weight_decay) assume_("--weight-decay", {"0"});
}

void GrpoSetup::check_rewards() const {
  if (rewards_.empty())
    refuse(
        "--objective grpo needs a reward; add --reward exact-match, --reward final-number, "
        "--reward pattern:REGEX or --reward COMMAND");
  // A checkpoint may come from a stranger, so it never chooses a program to run.
  if (!job_.given.settings.contains("--reward") &&
      std::ranges::count(rewards_, RewardSpec::kProgram, &RewardSpec::kind) > 0) {
    Values flags(rewards_.size());
    std::ranges::transform(rewards_, flags.begin(), &RewardSpec::flag);
    refuse(
        "{} was rewarded by a program, and a checkpoint never starts one; if you trust it, add {}",
        job_.source->folder().string(), join(flags, " "));
  }
  for (const RewardSpec& reward : rewards_) check_reward(reward);
}

ExampleNotes GrpoSetup::read(const ExampleEncoder& encoder, int64_t vocab_size, int64_t context) {
  RunConfig& config = job_.config;
  if (!job_.tokenizer)
    refuse("--objective grpo needs the model's tokenizer; name it with --tokenizer-model");
  splits_ = read_prompts(config.data, encoder, vocab_size, [&](std::string_view answer) {
    for (const RewardSpec& reward : rewards_) check_answer(reward, answer);
  });
  if (splits_.rows[0].empty())
    refuse("there are no training prompts; give them a larger share of --split, or {}",
           kSplitFlags[0]);
  job_.sample_prompt = splits_.sample_prompt;
  job_.chats = splits_.has_chats;

  std::vector<int32_t> lengths;
  for (const std::vector<PromptRow>& rows : splits_.rows) {
    for (const PromptRow& row : rows) lengths.push_back(int32_t(row.ids.size()));
  }
  choose_lengths(std::move(lengths), context);
  for (size_t split = 0; split < 3; ++split) leave_out_long_prompts(split);
  config.epoch = {.samples = std::ssize(splits_.rows[0]) * config.grpo.num_generations};

  std::set<int32_t> used;
  for (const PromptRow& row : splits_.rows[0]) used.insert(row.ids.begin(), row.ids.end());
  ExampleNotes notes;
  notes.has_messages = splits_.has_chats;
  notes.tokens_used.assign(used.begin(), used.end());
  return notes;
}

// A row holds a prompt and all of its longest completion.
void GrpoSetup::choose_lengths(std::vector<int32_t> prompts, int64_t context) {
  constexpr int32_t kUsualPrompt = 512;
  constexpr int64_t kModest = 2048;
  const RunConfig& config = job_.config;
  const int64_t most = config.sequence_length.value_or(context);
  assume_("--max-completion-length",
          {std::to_string(std::clamp<int64_t>(most / 2, 1, GrpoFlags::kUsualCompletionLength))});
  const int64_t completion = config.grpo.max_completion_length.value();
  if (completion >= most) {
    refuse("--max-completion-length {} leaves no room for a prompt in {} {}; lower it", completion,
           config.sequence_length ? "--seq-length" : "the model's context of", most);
  }
  if (prompts.empty()) prompts = {kUsualPrompt};
  for (int32_t& length : prompts) length += int32_t(completion);
  assume_(
      "--seq-length",
      {std::to_string(row_length(prompts, {context, kModest, /*packs=*/false, job_.on_gpu()}))});
}

void GrpoSetup::leave_out_long_prompts(size_t split) {
  const int64_t completion = *job_.config.grpo.max_completion_length,
                room = *job_.config.sequence_length - completion;
  const auto is_long = [&](const PromptRow& row) { return std::ssize(row.ids) > room; };
  std::vector<PromptRow>& rows = splits_.rows[split];
  const auto first = std::ranges::find_if(rows, is_long);
  if (first == rows.end()) return;
  const std::string why = fmt::format(
      "over {} tokens, such as {} with {}; raise --seq-length, or lower --max-completion-length",
      room, first->place, first->ids.size());
  const size_t count = std::erase_if(rows, is_long);
  if (rows.empty() && (split == 0 || job_.config.data.paths.empty()))
    refuse("every {} prompt has {}", kSplitNames[split], why);
  warn_of("data-left-out", "{} of the {} prompts are left out for having {}",
          human_count(int64_t(count)), kSplitNames[split], why);
}

void GrpoSetup::serve(const ExampleEncoder& encoder) {
  const Recipe& recipe = job_.recipe;
  auto train =
      std::make_unique<PromptSet>(std::move(splits_.rows[0]), recipe.rollouts->group, recipe.seed);
  job_.train_size = train->describe();
  job_.data_digest = train->digest();
  const PromptRow& row = train->rows()[0];
  info("training data: {}; a step samples {} completions of up to {} tokens for each of {}",
       job_.train_size, recipe.rollouts->group, recipe.rollouts->max_tokens,
       count_of(recipe.batch.full / recipe.rollouts->group, "prompt"));
  info("a prompt: {:.600}", job_.tokenizer->decode(row.ids));
  if (std::ranges::any_of(rewards_, &RewardSpec::needs_answer))
    info("its answer: {:.600}", row.answer);
  if (std::ranges::count(rewards_, RewardSpec::kFinalNumber, &RewardSpec::kind) > 0)
    info("its final number: {}", final_number(row.answer).value_or(NAN));
  job_.train = std::move(train);

  // --eval-iters takes prompts from all over the file, which may be sorted.
  const auto hold_out = [&](std::vector<PromptRow>& rows, int64_t& samples) {
    const int64_t batches =
        std::min<int64_t>(job_.config.eval_iterations.value_or(INT64_MAX), 1 << 24);
    samples = std::min(std::ssize(rows), batches * recipe.batch.full);
    return samples > 0 ? std::make_unique<PromptSet>(std::move(rows), 1, /*seed=*/0) : nullptr;
  };
  job_.validation = hold_out(splits_.rows[1], job_.validation_samples);
  job_.test = hold_out(splits_.rows[2], job_.test_samples);
  info("validation data: {}",
       job_.validation ? count_of(job_.validation_samples, "prompt") : "none");

  job_.stop_tokens = job_.model.end_tokens;
  if (const auto end = job_.tokenizer->end_of_document()) job_.stop_tokens.push_back(*end);
  if (job_.chats)
    std::ranges::copy(encoder.chat()->stop_ids(), std::back_inserter(job_.stop_tokens));
}

}  // namespace megalith
