#include "eval/answers.h"

#include "base/log.h"
#include "base/strings.h"
#include "eval/rows.h"
#include "infer/incremental_detokenizer.h"
#include "infer/reward.h"

namespace megalith {
namespace {

struct Attempt {
  const PromptRow& prompt;
  RowScore& score;
  std::vector<int32_t> ids;
  enum { kLength, kEndToken, kStopString } finish = kLength;
};

void generate_answers(const ScoredModel& model, std::span<Attempt> attempts) {
  const EvalConfig& config = model.config;
  std::vector<int32_t> ends = model.checkpoint.config().end_tokens;
  if (const auto end = model.tokenizer->end_of_document()) ends.push_back(*end);
  if (const auto& chat = model.encoder.chat())
    std::ranges::copy(chat->stop_ids(), std::back_inserter(ends));
  int64_t longest = 0;
  for (const Attempt& attempt : attempts)
    longest = std::max(longest, std::ssize(attempt.prompt.ids));

  const auto start = [&](int64_t index, Request& request) {
    Attempt& attempt = attempts[index];
    request = {attempt.prompt.ids,
               config.sampling,
               {.seed = uint32_t(config.seed), .site = uint32_t(index)}};
    request.step =
        [&, text = IncrementalDetokenizer(model.tokenizer.get(), request.ids, config.stops)](
            int32_t drawn, ConstTensor) mutable {
          attempt.ids.push_back(drawn);
          request.ids.push_back(drawn);
          if (!text.add(drawn)) attempt.finish = Attempt::kStopString;
          if (std::ranges::count(ends, drawn) > 0) attempt.finish = Attempt::kEndToken;
          return attempt.finish == Attempt::kLength &&
                 std::ssize(attempt.ids) < config.max_new_tokens &&
                 std::ssize(request.ids) <= model.context;
        };
  };
  model.run(std::ssize(attempts), std::min(model.context, longest + config.max_new_tokens), start,
            [](int64_t, const Request&) {});
}

Completion completion_in(const ScoredModel& model, const Attempt& attempt) {
  Completion completion = completion_of(*model.tokenizer, attempt.prompt, attempt.ids,
                                        attempt.finish != Attempt::kEndToken);
  completion.is_truncated = attempt.finish == Attempt::kLength;
  size_t end = completion.text.size();
  for (const std::string& stop : model.config.stops)
    end = std::min(end, completion.text.find(stop));
  completion.text.resize(end);
  return completion;
}

}  // namespace

ModelScores score_answers(const ScoredModel& model) {
  const EvalConfig& config = model.config;
  const std::vector<RewardSpec> specs = config.rewards.reward_specs();
  PromptSplits splits =
      read_prompts(config.data, model.encoder, model.checkpoint.config().spec.vocab,
                   [&](std::string_view answer) {
                     for (const RewardSpec& spec : specs) check_answer(spec, answer);
                   });
  std::vector<PromptRow>& prompts = splits.rows[size_t(config.split())];
  if (prompts.empty()) refuse("there are no rows to score; check --data-path and --split");
  keep_spread(prompts, config.max_rows);
  // They start now, so that a program that cannot does not waste the generation.
  std::vector<std::unique_ptr<Reward>> rewards;
  rewards.reserve(specs.size());
  for (const RewardSpec& spec : specs)
    rewards.push_back(open_reward(spec, config.rewards.reward_timeout));

  ModelScores scores{.model = config.load, .averaged = {"reward"}};
  scores.rows.reserve(prompts.size());
  std::vector<Attempt> attempts;
  for (const PromptRow& prompt : prompts) {
    RowScore& score = scores.rows.emplace_back(RowScore{prompt.place, prompt.json});
    if (std::ssize(prompt.ids) > model.context) continue;
    score.fields["reward"] = nullptr;
    attempts.push_back({prompt, score});
  }
  model.report_long_rows(scores, "shorten them, or raise any --seq-length");
  info("a prompt: {:.600}", model.tokenizer->decode(attempts[0].prompt.ids));
  generate_answers(model, attempts);

  std::vector<Completion> completions;
  completions.reserve(attempts.size());
  for (const Attempt& attempt : attempts) completions.push_back(completion_in(model, attempt));
  for (size_t k = 0; k < specs.size(); ++k) {
    rewards[k]->submit(completions);
    std::optional<std::vector<float>> values;
    while (!values) values = rewards[k]->scores();
    const std::string name = "rewards/" + specs[k].name;
    if (specs.size() > 1) scores.averaged.push_back(name);
    for (size_t i = 0; i < attempts.size(); ++i) {
      OrderedJson& fields = attempts[i].score.fields;
      const double value = (*values)[i];
      if (std::isnan(value)) continue;
      fields["reward"] = (fields["reward"].is_null() ? 0 : fields["reward"].get<double>()) +
                         specs[k].weight * value;
      if (specs.size() > 1) fields[name] = value;
    }
  }
  const auto has_none = [](const Attempt& each) { return each.score.fields["reward"].is_null(); };
  if (const int64_t count = std::ranges::count_if(attempts, has_none); count > 0) {
    warn_of("data-left-out",
            "{} of {} got no reward, such as {}, and the mean leaves them out; give 0 to an answer "
            "that should count as wrong",
            human_count(count), count_of(std::ssize(attempts), "row"),
            std::ranges::find_if(attempts, has_none)->score.place);
  }
  constexpr const char* kFinishes[] = {"length", "end", "stop"};
  for (size_t i = 0; i < attempts.size(); ++i) {
    attempts[i].score.fields.update({{"completion", completions[i].text},
                                     {"finish_reason", kFinishes[attempts[i].finish]},
                                     {"completion_tokens", attempts[i].ids.size()}});
  }
  scores.averaged.emplace_back("completion_tokens");
  if (const int64_t cut = std::ranges::count(completions, true, &Completion::is_truncated);
      cut > 0) {
    warn_of("text-cut",
            "{} did not finish {} of {}, which count as they stand; raise --max-new-tokens, or "
            "add --stop",
            config.load, human_count(cut), count_of(std::ssize(attempts), "answer"));
  }
  return scores;
}

}  // namespace megalith
