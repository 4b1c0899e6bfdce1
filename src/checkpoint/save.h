// Saving. A kill at any moment leaves every finished checkpoint whole, and one of them named
// latest.
#pragma once

#include "checkpoint/config_json.h"
#include "checkpoint/manifest.h"
#include "model/model.h"

namespace megalith {

// The folder of --save, locked against other runs for as long as this lives.
class SaveFolder {
 public:
  explicit SaveFolder(fs::path root);

  // Refuses a folder that holds another run's checkpoints, and clears what a killed run left.
  // `resumed` is the checkpoint that this run continues, if any, and `iteration` its iteration.
  void claim(const fs::path& resumed, int64_t iteration) const;

  // Refuses now what would otherwise fail at the first save.
  void check_room(const Model& model) const;

  struct Contents {
    const Model& model;
    const ModelConfig& config;
    const std::map<std::string, std::string>& side_files;  // The tokenizer's and the like, by name.
    Manifest manifest;                                     // Its files are filled in.
  };
  // Writes, syncs, renames, and only then names the checkpoint as the latest.
  fs::path save(Contents contents) const;

  // Deletes all but the newest `keep` of our checkpoints up to `iteration`.
  void prune(int64_t iteration, int64_t keep) const;

 private:
  void discard(const fs::path& folder) const;

  fs::path root_;
  Descriptor lock_;
};

}  // namespace megalith
