// Saves checkpoints atomically. A kill at any moment leaves every finished checkpoint intact, and
// one of them named as the latest.
#pragma once

#include "checkpoint/native/run_folder.h"
#include "checkpoint/native/write.h"

namespace megalith {

// The folder of --save, locked against other runs for as long as this lives. Every rank makes
// the same calls, and rank 0 is in charge of the folder.
class SaveFolder {
 public:
  // With `read_only`, the constructor and claim() make the same checks but change nothing.
  SaveFolder(fs::path root, World& world, bool read_only = false);

  // Refuses a folder that holds another run's checkpoints, and clears what a killed run left.
  // `resumed` is the checkpoint that this run continues, if any, and `iteration` its iteration.
  void claim(const fs::path& resumed, int64_t iteration) const;

  // Records that the job with this key has started here, so that a restart of it may resume.
  void begin(const std::string& job_key) const;
  static bool was_begun_by(const fs::path& root, const std::string& job_key);
  // For a run that goes back to `iteration`: moves the checkpoints after it to a new folder.
  void set_aside_after(int64_t iteration, std::string_view prefix = "replaced-") const;
  // If the latest checkpoint is damaged and an earlier one is whole, makes that one the latest.
  // Returns the checkpoint whose files it found to match their checksums, if any. It refuses to
  // undo a change of flags, unless they are `given` again.
  fs::path skip_damaged(bool with_optimizer, const Settings& given) const;

  // Checks that all ranks see the same folder, so that the first save will not fail.
  void require_shared() const;
  // Whether every rank sees rank 0's lock on the folder.
  bool is_lock_shared() const;

  // Marks a file beside the checkpoints as local, so that Git and uploads to the hub leave it out.
  void keep_private(std::string_view name) const;
  void write_private(std::string_view name, const std::string& contents) const;

  // Writes, syncs, renames, and only then names the checkpoint as the latest. `is_wanted` is asked
  // after the writing, and if it says no, nothing is left and the result is empty.
  fs::path save(CheckpointContents contents, ShardGatherer& gatherer, Consensus& consensus,
                const std::function<bool()>& is_wanted) const;

  // Points the link `best` at a checkpoint, and returns the path to load it by.
  fs::path mark_best(int64_t iteration) const;

  void remove(int64_t iteration) const;  // Unless it is an adapter's base.
  // Deletes our checkpoints up to `iteration`, except for the newest `keep`, the `spared` one and
  // the one that `best` links to.
  void prune(int64_t iteration, int64_t keep, int64_t spared = -1) const;

 private:
  bool in_charge() const { return world_.rank() == 0; }
  void lock() const;
  // False if the file system has no links.
  bool link(std::string_view name, int64_t iteration) const;
  void publish(int64_t iteration) const;
  void discard(const fs::path& folder) const;

  fs::path root_;
  mutable std::set<std::string> unlinked_;  // The names that have had their warning.
  World& world_;
  bool read_only_;
  Descriptor name_lock_;
  mutable Descriptor lock_;
};

}  // namespace megalith
