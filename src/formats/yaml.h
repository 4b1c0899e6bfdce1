// YAML files, within limits that make the tree safe to walk.
#pragma once

#include <yaml-cpp/yaml.h>

#include <string>

#include "base/file.h"

namespace megalith {

// Decoded as by TextStream, and with a line feed for an old Mac's line end.
std::string read_yaml_text(const fs::path& path);

// One document. Its size and depth are bounded with every alias written out. `origin` names the
// text in errors.
YAML::Node parse_yaml(const std::string& text, const std::string& origin);

}  // namespace megalith
