// How each family names and lays out our parameters. A family is a table, not a class.
#pragma once

#include "model/spec.h"
#include "params/table.h"

namespace megalith {

// A tensor in a file, made of runs of a parameter's rows.
struct NamedTensor {
  struct Run {
    int64_t first, count;
  };

  std::string name;
  Param param;
  std::vector<Run> runs;
  bool transposed = false;  // The file has the whole matrix as [in, out].

  Shape shape(const ParamTable& table) const;  // In the file.
};

// The family "megalith" gives our own names and layouts, one tensor for each parameter.
std::vector<NamedTensor> name_tensors(const std::string& family, const ModelSpec& spec,
                                      const ParamTable& table);

// Other names that published files use for the same tensor.
std::vector<std::string> other_spellings(const std::string& name);

// Masks and frequencies that old files hold, and that follow from the config.
bool is_derived_buffer(std::string_view name);

}  // namespace megalith
