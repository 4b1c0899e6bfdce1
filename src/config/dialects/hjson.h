// DeepSpeed reads its config as Hjson: JSON in which comments are allowed, and quotes and commas
// may be left out.
#pragma once

#include <string>
#include <string_view>

namespace megalith {

// The same settings as YAML, each on the line where it was. `file` is for messages.
std::string hjson_as_yaml(std::string_view text, const std::string& file);

}  // namespace megalith
