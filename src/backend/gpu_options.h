#pragma once

#include <cstdint>

namespace megalith {

// For cuBLASLt, as NVIDIA advises for Hopper and later.
inline constexpr int64_t kGemmWorkspaceBytes = 32 << 20;

enum class AttentionChoice { kAuto, kFused, kUnfused };

struct GpuOptions {
  AttentionChoice attention = AttentionChoice::kAuto;
  // With neither, attention repeats bit for bit where cuDNN can and there is the memory.
  bool allow_nondeterministic = false, deterministic = false;
  int ordinal = 0;  // Which of the visible cards.

  bool operator==(const GpuOptions&) const = default;
};

}  // namespace megalith
