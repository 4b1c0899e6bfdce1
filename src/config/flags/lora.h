// The flags for LoRA.
#pragma once

#include "config/flags/table.h"

namespace megalith {

// How to load the weights that an adapter goes on, or a model that has no adapter.
struct BaseModel {
  // Overrides an adapter's base, and need not be the same files that the adapter was trained on.
  std::string name;
  bool in_4bit = false;
};

// Checkpoints do not store these as flags, because the adapter's own files hold them.
struct LoraFlags {
  std::optional<int64_t> rank;
  std::optional<double> alpha, dropout;
  Values targets, tokens;
  Values parameters;  // Of routed experts.
  BaseModel base;
};

void add_lora_flags(FlagTable& table, LoraFlags& flags);
void add_base_model_flags(FlagTable& table, BaseModel& base);  // A subset of those.

}  // namespace megalith
