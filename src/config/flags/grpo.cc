#include "config/flags/grpo.h"

#include "base/error.h"
#include "base/strings.h"

namespace megalith {

void add_reward_flags(FlagTable& table, GrpoFlags& flags) {
  table.stored
      .add_custom("--reward", Flag::Arity::kOne, "REWARD",
                  "exact-match, final-number, pattern:REGEX, or a command that speaks JSON Lines. "
                  "May be repeated, and the rewards are summed",
                  [&flags](const Values& values) { flags.rewards = values; })
      .repeats = true;
  table.stored.add("--reward-weights", "X", flags.reward_weights,
                   "One for each reward (default 1)");
  table.stored.add("--reward-timeout", flags.reward_timeout, {0.01, 1e6},
                   "Seconds that a command may take over a reply");
}

void add_grpo_flags(FlagTable& table, GrpoFlags& flags) {
  table.begin_group(std::string(kGrpoGroup));
  add_reward_flags(table, flags);
  table.stored.add("--num-generations", flags.num_generations, {2, 1 << 16},
                   "Completions of each prompt. The batch size counts completions");
  table.stored.add(
      "--max-completion-length", flags.max_completion_length, kSize,
      "Tokens in one (default 512, or half of --seq-length or of the context if that is less)");
  table.stored.add("--temperature", flags.sampling.temperature, {1e-3, 1e3},
                   "Of the sampling, and of the loss");
  table.stored.add("--top-k", flags.sampling.top_k, {0, kSize.most},
                   "Draw from this many tokens; 0 is all");
  table.stored.add("--top-p", flags.sampling.top_p, kFraction,
                   "Draw from the likeliest that hold this share");
  table.stored.add("--sampling-batch-size", flags.sampling_batch, {1, 4096},
                   "The most completions that a rank samples at once, which sizes its KV cache");
  table.unstored.add("--log-completions", "FILE", flags.completions_file,
                     "A line of JSON for each completion, with its rewards");
}

std::vector<RewardSpec> GrpoFlags::reward_specs() const {
  constexpr std::string_view kPrefix = "pattern:";
  constexpr const char* kNames[] = {"exact-match", "final-number", "pattern", "program"};
  if (!reward_weights.empty() && reward_weights.size() != rewards.size()) {
    refuse("--reward-weights has {}, and there {} {}; give one for each --reward",
           count_of(std::ssize(reward_weights), "weight"), rewards.size() == 1 ? "is" : "are",
           count_of(std::ssize(rewards), "reward"));
  }
  std::vector<RewardSpec> specs;
  for (const std::string& given : rewards) {
    RewardSpec spec{.given = given, .text = given};
    if (given == kNames[RewardSpec::kExactMatch]) spec.kind = RewardSpec::kExactMatch;
    if (given == kNames[RewardSpec::kFinalNumber]) spec.kind = RewardSpec::kFinalNumber;
    if (given.starts_with(kPrefix))
      spec = {RewardSpec::kPattern, given, given.substr(kPrefix.size())};
    const int64_t earlier = std::ranges::count(specs, spec.kind, &RewardSpec::kind);
    spec.name =
        earlier == 0 ? kNames[spec.kind] : fmt::format("{}-{}", kNames[spec.kind], earlier + 1);
    if (!reward_weights.empty())
      spec.weight = real_value("--reward-weights", reward_weights[specs.size()], {-1e6, 1e6});
    specs.push_back(spec);
  }
  return specs;
}

}  // namespace megalith
