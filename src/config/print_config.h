// The output of --print-config.
#pragma once

#include "config/dialects/resolution.h"
#include "config/recipe.h"
#include "io/json.h"

namespace megalith {

// Every flag that has a value, as {flag, value, origin}. `settings` may hold more than `given`:
// what a checkpoint supplied. `config` has had its defaults written in.
struct ResolvedFlag {
  std::string flag;
  Values values;
  std::string origin;
};
std::vector<ResolvedFlag> resolved_flags(const Resolution& given, const Settings& settings,
                                         RunConfig config, const ModelSpec& spec, bool loaded);

std::string config_text(const std::vector<ResolvedFlag>& flags);
// A job file that gives the same run. Defaults are only comments, since the data may change them.
std::string config_yaml(const std::vector<ResolvedFlag>& flags, const Resolution& given);
Json config_json(const std::vector<ResolvedFlag>& flags);

}  // namespace megalith
