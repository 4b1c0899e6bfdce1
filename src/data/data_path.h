// Opens the paths of the data flags as token files.
#pragma once

#include <string>

#include "data/cache/data_cache.h"
#include "data/sources.h"
#include "formats/token_file.h"

namespace megalith {

// Whether `path` names text for locate_data, as opposed to token files. Only names are examined, so
// that a pipe is not drained and nothing is downloaded.
bool is_text_path(const std::string& path, const DataConfig& config);

// Whether `path` names any existing data.
bool is_data_path(const std::string& path, const DataConfig& config);

// A token file's prefix, its .bin or .idx file, preprocess's --output-prefix, or text to tokenise
// now, and the weights by which it is split.
struct PathToSplit {
  std::string path;
  std::array<double, 3> split;
};

struct SplitTokenFile {
  std::shared_ptr<const TokenFile> file;
  std::array<int64_t, 4> bounds;  // As split_bounds() gives them.
  std::array<int64_t, 3> tokens;
};

// Ids are spot-checked against the vocabulary.
std::vector<SplitTokenFile> open_data_paths(std::span<const PathToSplit> paths,
                                            const DataConfig& config, const DataContext& context,
                                            DataCache& cache);

}  // namespace megalith
