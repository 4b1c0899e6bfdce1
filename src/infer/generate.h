// The `generate` command: continues prompts, or holds a conversation.
#pragma once

#include "config/flags/common.h"
#include "config/flags/dmc.h"
#include "infer/engine.h"
#include "infer/prompts.h"

namespace megalith {

struct GenerateConfig {
  std::string load;
  BaseModel base_model;
  CommonConfig common;
  TokenizerConfig tokenizer;
  Precision precision;
  PromptFlags prompt;
  std::optional<int64_t> max_new_tokens;
  Sampling sampling;
  int64_t seed = 1234;
  Values stops;
  bool ignore_end = false;
  int64_t batch_size = 16;
  std::optional<int64_t> cache_bytes;
  DmcFlags dmc;
  std::optional<int64_t> max_length;  // Counts the prompt too. Used only without max_new_tokens.
};

enum class Finish { kEndToken, kStopString, kLength, kContext, kCache };

struct Generation {
  int64_t prompt_tokens = 0;
  std::string text;             // What follows the prompt. Without a tokenizer, the ids.
  std::vector<int32_t> tokens;  // The new ids, with the end token if one came.
  Finish finish = Finish::kLength;
  double tokens_per_second = 0;  // Of this sequence alone.
  Compression compression;
  std::string_view row;  // The prompt's.

  // Totals for the whole run, up to the end of this sequence.
  Throughput throughput;
  int64_t cache_bytes = 0;
};

// Callbacks for the progress of generate(). Prompts are reported one at a time, in order.
struct Listener {
  std::function<void()> has_tokenizer = [] {};
  std::function<void(bool uses_dmc)> has_weights = [](bool) {};
  // Receives the prompt, unless it is a chat's, and then the new text as it is generated.
  std::function<void(std::string_view)> show = [](std::string_view) {};
  std::function<void(const Generation&)> done = [](const Generation&) {};
  // Returns the user's next turn in a conversation, or nullopt to end it.
  std::function<std::optional<std::string>()> read_user_turn;
};

// Continues the config's prompts. If it has none, holds a conversation.
void generate(const GenerateConfig& config, Backend& backend, const Listener& listener);
// The same, for a checkpoint that is already open.
void generate(const GenerateConfig& config, const Checkpoint& checkpoint, Backend& backend,
              const Listener& listener);

}  // namespace megalith
