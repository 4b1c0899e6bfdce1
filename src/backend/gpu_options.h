#pragma once

namespace megalith {

enum class AttentionChoice { kAuto, kFused, kUnfused };

struct GpuOptions {
  AttentionChoice attention = AttentionChoice::kAuto;
  bool allow_nondeterministic = false;

  bool operator==(const GpuOptions&) const = default;
};

}  // namespace megalith
