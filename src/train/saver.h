// Saves a run's checkpoints, in the background if the memory plan has room for a snapshot.
#pragma once

#include <future>

#include "train/job/job.h"

namespace megalith {

// Every rank makes the same calls. A save in the background becomes a checkpoint only after
// confirm(true), since the loss that shows its weights to be sound comes from the next step.
class Saver {
 public:
  Saver(const Job& job, const Model& model, Consensus& consensus, bool in_background);
  Saver(const Saver&) = delete;
  ~Saver();

  bool in_background() const { return snapshot_.has_value(); }
  bool awaits_confirmation() const { return verdict_.has_value(); }

  // Returns when the state may change again. `then` runs on rank 0 once the checkpoint is in place.
  // The save before must have been waited for. `clock` has run since training stopped.
  void save(CheckpointContents contents, const std::function<void()>& then, const Stopwatch& clock);
  void confirm(bool is_sound);
  // If the save has failed, the next vote throws.
  void poll();
  void wait();  // Throws on all ranks if it failed.

  const fs::path& latest() const { return latest_; }  // Of those that were waited for.

 private:
  void collect();

  const Job& job_;
  const Model& model_;
  Consensus& consensus_;
  std::unique_ptr<World> background_;
  std::optional<Snapshot> snapshot_;
  std::optional<ShardGatherer> gatherer_;
  std::optional<std::promise<bool>> verdict_;
  std::future<fs::path> writing_;
  fs::path latest_;
};

}  // namespace megalith
