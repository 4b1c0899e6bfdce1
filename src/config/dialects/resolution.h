// A command line with its config files worked in.
#pragma once

#include <set>

#include "base/error.h"
#include "config/flags.h"

namespace megalith {

struct Resolution {
  Settings settings;
  std::map<std::string, std::string> origins;  // Of the flags that were not typed.
  std::set<std::string> assumed;               // Those that are only a dialect's default.
  bool settles_precision = false;              // A config says fp32 by saying nothing else.
  Values notes, warnings;                      // For the log.

  Settings stated() const;  // Without the assumed.
  // The error, with the origins of the flags that it names.
  Error explained(const Error& error) const;
};

// Flags override files, except under --deepspeed. `ranks` is 0 while the job's size is unknown,
// which leaves out what depends on it.
Resolution resolve(const Settings& given, int ranks);

}  // namespace megalith
