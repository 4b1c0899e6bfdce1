// A checkpoint names its data in a way that survives a move of the project, and that shows nothing
// of the machine around the project.
//
//   ../../data/book.txt     in the project's folder, and relative to the checkpoint's
//   @5f0c…/corpus           elsewhere; the hash is of a folder that kOutsideFoldersName lists
//
// `%` and bytes that are not UTF-8 are written as in a URL. Release 0.1.0 stored absolute paths.
#pragma once

#include "base/file.h"
#include "config/flags/table.h"

namespace megalith {

// The file that lists folders outside the project. It lies beside a run's checkpoints, so that a
// shared checkpoint does not reveal them.
inline constexpr std::string_view kOutsideFoldersName = ".megalith-paths";

struct StoredPaths {
  Settings settings;
  std::string outside_folders;  // The content of kOutsideFoldersName. Empty if it needs none.
};

// `settings` has absolute paths. The project's folder is the current one if `save` is in it, and
// otherwise the parent of `save`.
StoredPaths store_paths(Settings settings, const fs::path& save);

// Makes the paths absolute again. A file that is not where the checkpoint says is looked for in the
// current folder, in case the checkpoint was moved without its project.
Settings restore_paths(Settings settings, const fs::path& checkpoint);

}  // namespace megalith
