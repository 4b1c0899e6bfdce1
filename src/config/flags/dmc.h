// The flags for Dynamic Memory Compression (DMC).
#pragma once

#include "comm/layout.h"
#include "config/flags/table.h"
#include "model/spec.h"

namespace megalith {

// Whatever these leave unset comes from the checkpoint.
struct DmcFlags {
  bool on = false, off = false;
  std::optional<int64_t> window;
  std::optional<double> offset;
};

inline constexpr Range kDmcWindows{0, 4096}, kDmcOffsets{-1e6, 1e6};

void add_dmc_flags(FlagTable& table, DmcFlags& flags);

// Says what a model has for which DMC is not defined, or nothing.
std::string_view why_not_dmc(const ModelSpec& spec);

struct DmcTrainingFlags {
  std::optional<double> retrofit, ratio, offset, temperature, rate_multiplier;
  std::optional<int64_t> window;
  std::string stage_steps;
  bool is_stage_one = false, is_stage_three = false, off = false;

  // As in NVIDIA's code, a run that names no stage is the second.
  bool any() const {
    return retrofit || ratio || offset || temperature || rate_multiplier || window ||
           is_stage_one || is_stage_three;
  }
};

void add_dmc_training_flags(FlagTable& table, DmcTrainingFlags& flags);

// What changes from step to step of a retrofit.
struct DmcStep {
  int stage = 2;
  double fade = 0;    // In the first stage.
  double target = 1;  // The compression.
};

// The first stage fades the logits' channels out, the second raises the target, and the third holds
// it. A run may have any of them.
struct DmcRecipe {
  Dmc settings;
  double temperature = 0.1, ratio = 4;
  double rate_multiplier = 1;  // Of the learning rate, for the rows that make the decisions.
  int64_t fade_end = 0, ramp_end = 0;  // The steps done when the first two stages end.

  DmcStep at(int64_t steps_done) const;
};

// For a run of so many steps. It writes the stages' default lengths into `flags`.
std::optional<DmcRecipe> choose_dmc_recipe(DmcTrainingFlags& flags, int64_t steps);

// Names the flag whose ranks DMC cannot be trained on, or nothing.
std::string why_not_dmc(const ModelSpec& spec, const Layout& layout);

}  // namespace megalith
