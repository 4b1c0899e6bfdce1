// megalith.json: what makes a Hugging Face folder one of our checkpoints.
#pragma once

#include <map>
#include <memory>

#include "base/arithmetic.h"
#include "base/file.h"
#include "config/flags/table.h"
#include "data/order/blend_state.h"
#include "io/digest.h"
#include "optim/loss_scale.h"
#include "optim/schedules.h"

namespace megalith {

inline constexpr std::string_view kManifestName = "megalith.json";

// All that a run carries from step to step, besides its tensors.
struct RunState {
  int64_t iteration = 0;
  int64_t consumed_samples = 0;
  int64_t updates = 0;          // Iterations that were not skipped: Adam's step count.
  int64_t updated_samples = 0;  // The samples in those iterations, for the LR schedule.
  LossScale loss_scale;
  bool owes_validation = false;  // An interruption cut this iteration's validation short.
  // The lowest validation loss among the checkpoints that --keep-best has kept, and its iteration.
  std::optional<double> best_loss;
  int64_t best_iteration = 0;
  std::string
      best_validation_digest;  // Of the data that it was measured on. Release 0.1.0 stored none.
  std::optional<LrRestart> lr_restart;
  std::optional<double> target_reached_with;  // The validation loss that ended the run here.
};

struct Manifest {
  RunState state;
  Settings settings;  // The run's flags, defaults included.
  std::string data;   // The training data's size, in words, to notice a change.
  // The checkpoint's other files; at least its tensor files.
  std::map<std::string, FileDigest> files;
  std::optional<int64_t> context;  // An adapter's context length, which may exceed its base's.
  // Of the training data, and of an adapter's base. Release 0.1.0 stored neither.
  std::string data_digest, base_digest;
  std::map<std::string, std::string> base_settings;  // An adapter's settings_of_base().
  // Of shuffled documents. Release 0.1.0 stored neither.
  std::optional<BlendState> training_blend, validation_blend;
  std::optional<int64_t> epoch_samples;  // If the run's length is in epochs.
};

std::string manifest_text(const Manifest& manifest);
// Checks the manifest itself and the small files that it lists. People edit those, so only a change
// that could be a flipped bit is refused, and any other gets a warning.
std::optional<Manifest> read_manifest(const fs::path& folder, bool warns = true);

// Verifies the checksums of the tensor files whose names start with `stem`. The ranks of a job
// divide the files among them.
void verify_files(const fs::path& folder, const Manifest& manifest, std::string_view stem,
                  Partition partition);

// The same for all that a resume reads, with no warnings. kIfThere takes a checkpoint with none of
// the optimizer's files to have had them deleted, which is no damage.
enum class OptimizerFiles { kIgnored, kIfThere, kRequired };
void verify_checkpoint(const fs::path& folder, OptimizerFiles optimizer, Partition partition);

}  // namespace megalith
