// Lists the contents of the tensor files and pickles at a path, without running or loading any.
#pragma once

#include <vector>

#include "base/file.h"
#include "formats/torch/pickle_globals.h"

namespace megalith {

struct FileSurvey {
  struct Tensor {
    std::string name, type;
    std::vector<int64_t> shape;
  };

  fs::path path;
  std::vector<Tensor> tensors;
  PickleGlobals globals;         // Of a damaged file, those before the damage.
  std::string damage;            // Why it could not be read to its end, if so.
  std::string gguf_metadata;     // JSON.
  bool is_other_format = false;  // The reason is not damage, but a format that we do not read.
};

// Surveys one file, or every tensor file and pickle under a folder whatever its name, in sorted
// order. Tensors are listed only if `path` is the file itself, or the file lies under `listed`.
std::vector<FileSurvey> survey_files(const fs::path& path, const fs::path& listed);

}  // namespace megalith
