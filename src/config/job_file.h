// A job file: a command's own flags, as YAML.
#pragma once

#include "config/flags/table.h"

namespace megalith {

inline const std::string kJobFileFlag = "--config";

void add_job_file_flag(FlagTable& table);

// Whether YAML files that were given with no flag are job files, and not GPT-NeoX's.
bool are_job_files(const FlagTable& table, const Values& paths);

// Replaces --config by the flags in its files. A later file overrides an earlier one, and the
// command line overrides them all. The files' values are applied, so that errors can name a line.
void expand_job_files(const FlagTable& table, Settings& settings);

// "key: value"
std::string job_file_line(const Flag& flag, const Values& values);

}  // namespace megalith
