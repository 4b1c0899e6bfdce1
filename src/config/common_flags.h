// Flags that several commands share.
#pragma once

#include "config/flags.h"
#include "text/tokenizer.h"

namespace megalith {

enum class Device { kAuto, kCpu, kCuda };

struct CommonConfig {
  Device device = Device::kAuto;
  std::optional<int64_t> threads;
  bool json = false;
};

void add_common_flags(FlagTable& table, CommonConfig& config);
void add_tokenizer_flags(FlagTable& table, TokenizerConfig& config);

}  // namespace megalith
