// The built-in rewards, and the replies of a reward's program.
#include "infer/reward.h"

#include <random>

#include "base/strings.h"
#include "infer/reward_program.h"
#include "support/helpers.h"

namespace megalith {
namespace {

TEST(Reward, TheFinalNumberIsReadAsPeopleWriteIt) {
  const std::pair<const char*, double> cases[] = {{"48 + 24 = <<48+24=72>>72 clips.\n#### 72", 72},
                                                  {"It costs $1,250.50.", 1250.5},
                                                  {"1,2,3", 3},
                                                  {"1,2345", 2345},
                                                  {"so x = -4.", -4},
                                                  {"a loss of -$5", -5},
                                                  {"−7", -7},
                                                  {"10-3", 3},
                                                  {"about .5", 0.5},
                                                  {"in the end.5", 5},
                                                  {"3/4 of it", 0.75},
                                                  {R"(\boxed{-\frac{3}{4}} after 2 tries)", -0.75},
                                                  {R"(\boxed{1} no, \boxed{12{,}000})", 12000},
                                                  {R"(\boxed{\frac{-1}{2}})", -0.5},
                                                  {R"(\frac12)", 0.5},
                                                  {R"(\boxed{x = 90^\circ})", 90},
                                                  {R"(\boxed{\$18 \text{ a day}})", 18},
                                                  {"007", 7},
                                                  {"1e-05", 1e-5},
                                                  {"\xFF 9 \xFE", 9}};
  for (const auto& [text, number] : cases) EXPECT_EQ(final_number(text), number) << text;
  for (const char* text : {"", "none", "1/0", R"(3, so \boxed{x})", R"(\boxed{2x+1})"})
    EXPECT_EQ(final_number(text), std::nullopt) << text;
}

TEST(Reward, AnyIntegerIsFoundWithOrWithoutCommas) {
  std::mt19937_64 lot(1);
  for (int i = 0; i < 200; ++i) {
    const auto size = int64_t(lot() >> (14 + lot() % 50));
    for (const std::string& digits : {human_count(size), std::to_string(size)})
      ASSERT_EQ(final_number(fmt::format("Of 3 ways, {}{}.", i % 2 == 0 ? "" : "-", digits)),
                i % 2 == 0 ? size : -size);
  }
}

float score_of(const std::string& reward, const std::string& text, std::string_view answer) {
  const Completion completion{.text = text, .answer = answer};
  const auto check = open_reward(GrpoFlags{.rewards = {reward}}.reward_specs()[0], 1);
  check->submit({&completion, 1});
  return check->scores().value()[0];
}

TEST(Reward, BuiltInChecksGiveOneOrZero) {
  EXPECT_EQ(score_of("exact-match", "<think>Rome?</think>\n Paris\n", "Paris"), 1);
  EXPECT_EQ(score_of("exact-match", "Paris.", "Paris"), 0);
  EXPECT_EQ(score_of("final-number", "It is 72.0", "#### 72"), 1);
  EXPECT_EQ(score_of("final-number", "1000000001", "1000000000"), 0);
  EXPECT_EQ(score_of("final-number", "<think>0</think> I cannot say", "0"), 0);
  EXPECT_EQ(score_of("pattern:^<a>.*</a>$", "<a>two\nlines</a>", ""), 1);
  EXPECT_EQ(score_of("pattern:^<a>.*</a>$", "<a></a> and more", ""), 0);
}

TEST(Reward, AnAnswerWhoseLastNumberIsNotItsValueIsRefused) {
  const RewardSpec spec = GrpoFlags{.rewards = {"final-number"}}.reward_specs()[0];
  for (const char* answer :
       {"72", "-3.5", "$1,000", R"(\frac{1}{2})", "2+2 = 4, so she has 4 apples"})
    check_answer(spec, answer);
  for (const char* answer :
       {"blue", R"(2\sqrt{3})", "x^2", R"(so \boxed{(1, 2)})", "3:45", R"(\frac{x}{2})",
        R"(1 \frac{1}{2})", "2x+1", "[0,1]", "1 000", "2,5", "x = 2 or x = 3"})
    EXPECT_THAT(error_of([&] { check_answer(spec, answer); }), HasSubstr("a plain number"))
        << answer;
}

TEST(Reward, AReplyHasAnIdAndANumber) {
  EXPECT_EQ(parse_reward_reply(R"({"reward": -1.5, "id": 3, "why": "short"})").value().reward,
            -1.5);
  EXPECT_EQ(parse_reward_reply(R"({"id": 3, "reward": true})").value().reward, 1);
  EXPECT_TRUE(std::isnan(parse_reward_reply(R"({"id": 3, "reward": null})").value().reward));
  for (const char* line : {"1", "[]", R"({"reward": 1})", R"({"id": 1, "reward": "1"})",
                           R"({"id": 1, "reward": NaN})", R"({"id": 1, "reward": 1e99})"})
    EXPECT_FALSE(parse_reward_reply(line)) << line;
}

}  // namespace
}  // namespace megalith
