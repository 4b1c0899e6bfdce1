// The settings of `eval`.
#pragma once

#include "config/flags/common.h"
#include "config/flags/dmc.h"
#include "config/flags/grpo.h"
#include "config/flags/lora.h"

namespace megalith {

enum class EvalTask { kLoss, kMultipleChoice, kPreference, kGeneration };

struct EvalConfig {
  std::string load, compare;
  BaseModel base_model;
  CommonConfig common;
  TokenizerConfig tokenizer;
  DataConfig data;
  Precision precision;
  DmcFlags dmc;
  std::optional<int64_t> sequence_length, micro_batch, iterations;

  std::optional<EvalTask> task;  // If it is not given, the rewards and the rows show it.
  std::string scores_file;
  std::optional<int64_t> max_rows;
  int64_t batch_size = 16;
  bool shows_choices = false;
  GrpoFlags rewards;  // Only the flags of its rewards are given.
  Sampling sampling{.temperature = 0};
  int64_t max_new_tokens = 512, seed = 1234;
  Values stops;

  Split split() const {
    return data.valid_paths.empty() && !data.test_paths.empty() ? Split::kTest : Split::kValid;
  }
};

}  // namespace megalith
