// From a data path to its files. A path is one of:
//
//   FILE or PIPE
//   GLOB                                      with `*`, `?`, `[...]` and `**`
//   FOLDER[:CONFIG][:SPLIT]                   of files, from save_to_disk, or a cloned repository
//   OWNER/NAME[@REVISION][:CONFIG][:SPLIT]    on the hub; hf://datasets/ before it rules out a path
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace megalith {

// Returns at least one file, in order. `split` is "train", "validation" or "test", and applies if
// the path names no split. Logs what it chose, and downloads what the cache lacks. The result, or
// the error, is cached for the life of the process.
std::vector<fs::path> locate_data(const std::string& path, std::string_view split);

// These two send nothing over the network.
bool is_hub_data(const std::string& path);
// Whether `path` is a hub name, or an existing file, folder or glob.
bool names_data(const std::string& path);

// A form of the path that means the same from any folder and at any time. A hub name is pinned to
// the commit that locate_data uses, which may take a request to the hub.
std::string anchored_data_path(const std::string& path);
// Replaces each hub name that has no revision with its pinned form, if `stored` has that.
std::vector<std::string> with_revisions_of(const std::vector<std::string>& stored,
                                           std::vector<std::string> paths);

}  // namespace megalith
