#include <cmath>

#include "base/error.h"
#include "fuzz/targets.h"
#include "infer/reward_program.h"

namespace megalith::fuzz {

// The input serves as a program's reply, as a completion and as a row's answer.
void rewards(std::string_view input) {
  if (const auto reply = parse_reward_reply(input))
    return MEGALITH_CHECK(!std::isinf(reply->reward));
  MEGALITH_CHECK(std::isfinite(final_number(input).value_or(0)));
  const RewardSpec spec{.kind = RewardSpec::kFinalNumber};
  check_answer(spec, input);
  const Completion itself{.text = std::string(input), .answer = input};
  const auto reward = open_reward(spec, 1);
  reward->submit({&itself, 1});
  MEGALITH_CHECK(reward->scores().value()[0] == 1);
}

}  // namespace megalith::fuzz
