// Links an adapter to the base weights that it was trained on.
#pragma once

#include "base/file.h"
#include "model/spec.h"

namespace megalith {

// Returns a digest of the weights in a checkpoint's folder or file, or "" if there are none.
std::string digest_of_weights(const fs::path& path);

// What decides a model's output besides its tensors, by name. Checkpoints store these names and
// values, so an entry may be added but never respelt. The context is left out, since an adapter
// stores its own.
std::map<std::string, std::string> settings_of_base(const ModelSpec& spec);

// Says in words which of the stored settings `spec` does not have, or returns "". A name that only
// one side knows is passed over.
std::string changes_to_base(const std::map<std::string, std::string>& stored,
                            const ModelSpec& spec);

// `base` is an absolute path. If it no longer holds the weights with that digest, because the
// adapter and its base were moved together, returns their new location. Otherwise returns `base`.
fs::path find_moved_base(const fs::path& base, const fs::path& adapter, const std::string& digest);

// Notes, beside one of our checkpoints, that its run must not prune it. Any other folder is left
// alone.
void mark_as_base(const fs::path& checkpoint);
fs::path base_marker(const fs::path& checkpoint);

}  // namespace megalith
