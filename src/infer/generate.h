#pragma once

#include <functional>

#include "config/common_flags.h"

namespace megalith {

struct GenerateConfig {
  std::string load;
  CommonConfig common;
  TokenizerConfig tokenizer;
  Precision precision;
  std::optional<std::string> prompt;
  std::vector<int32_t> prompt_tokens;
  int64_t max_new_tokens = 128;
  double temperature = 0.8;
  int64_t seed = 1234;
};

struct Generation {
  std::string text;             // What follows the prompt. Without a tokenizer, the ids.
  std::vector<int32_t> tokens;  // The new ids, with the end token if one came.
  double tokens_per_second = 0;
  bool filled_context = false;  // It stopped early because the model has no more positions.
};

// A draw from softmax(logits / temperature), given `uniform` in (0, 1). Temperature 0 is greedy.
int32_t sample(std::span<const float> logits, double temperature, double uniform);

// `show` gets the prompt and then the new text as it comes, never with a character split.
Generation generate(const GenerateConfig& config, Backend& backend,
                    const std::function<void(std::string_view)>& show);

}  // namespace megalith
