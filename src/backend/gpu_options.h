#pragma once

namespace megalith {

enum class AttentionChoice { kAuto, kFused, kUnfused };

struct GpuOptions {
  AttentionChoice attention = AttentionChoice::kAuto;
  bool allow_nondeterministic = false;
  int ordinal = 0;  // Which of the visible cards.

  bool operator==(const GpuOptions&) const = default;
};

}  // namespace megalith
