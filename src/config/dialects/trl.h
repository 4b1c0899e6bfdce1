// The names that TRL, PEFT and transformers' Trainer give to settings. They are not accepted, since
// many differ from ours in their meaning, but each gets our own flag as its answer.
#pragma once

#include "config/flags/table.h"

namespace megalith {

// `name` is spelt as a flag, with dashes or underscores.
bool is_trl_name(const std::string& name);
// Returns unless it is one, and `table` has the flag that takes its place.
void refuse_trl_name(const FlagTable& table, const std::string& name);

}  // namespace megalith
