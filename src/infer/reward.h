// Rewards for generated text: built-in checks, and the user's own programs.
#pragma once

#include <memory>

#include "config/flags/grpo.h"
#include "data/prompt_set.h"

namespace megalith {

struct Completion {
  std::string prompt;            // As the model saw it, with the chat template's marks.
  std::string text;              // Without special tokens.
  std::span<const int32_t> ids;  // With the end token, if one came.
  bool is_truncated = false;
  std::string_view answer;  // The row's own.
  std::string_view row;     // A JSON object on one line.
};

// The arguments must outlive the result.
Completion completion_of(const Tokenizer& tokenizer, const PromptRow& prompt,
                         std::span<const int32_t> ids, bool is_truncated);

class Reward {
 public:
  virtual ~Reward() = default;

  // The completions must live until their scores have been returned.
  virtual void submit(std::span<const Completion> completions) = 0;
  // Waits a moment at most. Once all are scored, it returns a score for each, or NaN where the
  // reward does not apply.
  virtual std::optional<std::vector<float>> scores() = 0;
};

// Starts the reward's program, if it has one. That may take `timeout` seconds over each reply.
std::unique_ptr<Reward> open_reward(const RewardSpec& spec, double timeout);
// Makes the same checks, and starts nothing.
void check_reward(const RewardSpec& spec);
// Refuses a row's answer that the reward could not compare anything with.
void check_answer(const RewardSpec& spec, std::string_view answer);

// The last number in a text. It may be negative, have commas between its thousands, or be a
// fraction. If the text has a \boxed{}, the last box must hold just a number, with any unit.
std::optional<double> final_number(std::string_view text);

}  // namespace megalith
