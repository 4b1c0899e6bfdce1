// The flags that `generate`, `serve` and `eval` share.
#pragma once

#include "infer/generate.h"

namespace megalith {

void add_chat_template_flags(FlagTable& table, PromptFlags& prompt);
void add_stop_flag(FlagTable& table, Values& stops);
void add_sampling_flags(FlagTable& table, GenerateConfig& config, bool& ignores_generation_config);
// The cache, the tokenizer, the precision and the device.
void add_engine_flags(FlagTable& table, GenerateConfig& config);

}  // namespace megalith
