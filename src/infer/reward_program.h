// A reward that the user's own program computes. The program is started once, and exchanges lines
// of JSON over its standard input and output; docs/rewards.md has the protocol.
#pragma once

#include "base/os/program.h"
#include "infer/reward.h"

namespace megalith {

// Splits the command into words as a shell would. No shell runs it.
Program find_reward_program(const RewardSpec& spec);
std::unique_ptr<Reward> start_reward_program(const RewardSpec& spec, double timeout);

struct RewardReply {
  int64_t id = 0;
  float reward = 0;  // NaN for null.
};
std::optional<RewardReply> parse_reward_reply(std::string_view line);

}  // namespace megalith
