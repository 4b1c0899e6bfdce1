// Finds checkpoints in a run's folder, which may hold ours, Megatron's, DeepSpeed's, or a mix.
#pragma once

#include <vector>

#include "base/file.h"

namespace megalith {

inline constexpr std::string_view kLatestName = "latest_checkpointed_iteration.txt";
// The file that we write instead if kLatestName belongs to another trainer, which must still find
// its own checkpoint.
inline constexpr std::string_view kSecondLatestName = "latest_megalith_iteration.txt";

inline constexpr std::string_view kLastName = "last";  // A link to our latest checkpoint.

// Whether an iter_ folder has our manifest, or had it when our link was made to it.
bool is_own_checkpoint(const fs::path& folder);
// Whether `checkpoint` is an entry of `root`. Either may be reached through a link.
bool is_checkpoint_in(const fs::path& checkpoint, const fs::path& root);

fs::path iteration_folder(const fs::path& root, int64_t iteration);
// The iterations of all the iter_ folders in `root`, ours or not, oldest first.
std::vector<int64_t> iteration_folders(const fs::path& root);
// The iterations of our own checkpoints in `root`, oldest first.
std::vector<int64_t> saved_iterations(const fs::path& root);

// Parses the folder's name: N for iter_N or global_stepN, and 0 for release.
std::optional<int64_t> iteration_of(const fs::path& folder);
// Returns `folder` and its ancestors, through those that a run creates, up to the model's own
// folder and its parent.
std::vector<fs::path> enclosing_folders(const fs::path& folder);

// The path of the file that names our latest checkpoint in `root`. It need not exist.
fs::path own_pointer(const fs::path& root);
// Returns the later of our latest checkpoint and another trainer's. Ours is the one that
// own_pointer() names or, without that file, the newest.
std::optional<fs::path> latest_checkpoint(const fs::path& root);

}  // namespace megalith
