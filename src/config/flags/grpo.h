// The flags of GRPO. Their names and defaults are TRL's.
#pragma once

#include "backend/ops/settings.h"
#include "config/flags/table.h"

namespace megalith {

// One --reward.
struct RewardSpec {
  enum Kind { kExactMatch, kFinalNumber, kPattern, kProgram };

  Kind kind = kProgram;
  std::string given;
  std::string text;  // The pattern, or the command.
  std::string name;  // In the metrics.
  double weight = 1;

  bool needs_answer() const { return kind == kExactMatch || kind == kFinalNumber; }
  std::string flag() const { return spelt("--reward", {given}); }
};

struct GrpoFlags {
  static constexpr int64_t kUsualCompletionLength = 512;

  Values rewards, reward_weights;
  double reward_timeout = 120;
  int64_t num_generations = 8;
  std::optional<int64_t> max_completion_length;
  Sampling sampling{.temperature = 1};
  int64_t sampling_batch = 64;
  std::string completions_file;

  std::vector<RewardSpec> reward_specs() const;
};

inline constexpr std::string_view kGrpoGroup = "GRPO";
void add_grpo_flags(FlagTable& table, GrpoFlags& flags);
void add_reward_flags(FlagTable& table, GrpoFlags& flags);  // A subset of those.

}  // namespace megalith
