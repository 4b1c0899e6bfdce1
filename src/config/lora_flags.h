#pragma once

#include "config/flags.h"

namespace megalith {

// These do not travel as flags: an adapter's own files hold them.
struct LoraFlags {
  std::optional<int64_t> rank;
  std::optional<double> alpha, dropout;
  Values targets;
};

void add_lora_flags(FlagTable& table, LoraFlags& flags);

}  // namespace megalith
