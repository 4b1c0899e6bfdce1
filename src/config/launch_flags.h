// How many ranks there are, and how they find each other.
#pragma once

#include "config/flags.h"

namespace megalith {

struct LaunchConfig {
  std::optional<int64_t> ranks_per_node;
};

// Adds the group "Launch", whose flags may differ between ranks.
void add_launch_flags(FlagTable& table, LaunchConfig& config);

}  // namespace megalith
