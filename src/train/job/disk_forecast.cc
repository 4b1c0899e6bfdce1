#include "train/job/disk_forecast.h"

#include "base/strings.h"
#include "checkpoint/disk.h"
#include "checkpoint/peft/adapter_base.h"

namespace megalith {
namespace {

int64_t count_saves(const Job& job, int64_t done) {
  const RunConfig& config = job.config;
  int64_t last = job.recipe.iterations;
  if (const auto& exit = config.exit_interval) last = std::min(last, round_up(done + 1, *exit));
  if (last <= done) return 0;
  const auto is_extra = [&](int64_t iteration) {
    return iteration > done && iteration < last && iteration % config.save_interval != 0;
  };
  return ceil_div(last, config.save_interval) - done / config.save_interval +
         std::ranges::count_if(config.save_iterations, is_extra);
}

// The run's earlier checkpoints that --keep-last may delete.
int64_t count_prunable(const fs::path& root, int64_t done) {
  return std::ranges::count_if(saved_iterations(root), [&](int64_t iteration) {
    return iteration <= done && !fs::exists(base_marker(iteration_folder(root, iteration)));
  });
}

// Beside a small adapter, the tokenizer can be most of a checkpoint.
int64_t bytes_on_disk(const Job& job) {
  constexpr int64_t kBlock = 4096, kOwnFiles = 6, kHeaderBytesPerLayer = 12 << 10;
  int64_t bytes =
      checkpoint_bytes(job.model.spec, job.recipe.type, !job.config.skip_saving_optimizer);
  if (job.model.spec.lora && !job.model.second_prefix.empty())
    bytes += checkpoint_bytes(job.model.spec, job.recipe.type, /*with_optimizer=*/false);
  if (job.source && !job.model.spec.lora) bytes += bytes_in(job.source->other_towers());
  for (const auto& [name, contents] : job.side_files)
    bytes += round_up(std::ssize(contents), kBlock);
  if (!job.resumes())
    return bytes + kOwnFiles * kBlock + job.model.spec.layers() * kHeaderBytesPerLayer;
  int64_t measured = kBlock;  // The manifest, which lists the rest.
  for (const auto& [name, file] : job.source->manifest()->files) {
    if (!job.config.skip_saving_optimizer || !name.starts_with("optimizer"))
      measured += round_up(file.bytes, kBlock);
  }
  return std::max(bytes, measured);
}

}  // namespace

void require_disk_space_for_checkpoints(const Job& job) {
  const RunConfig& config = job.config;
  const int64_t done = job.earlier_state().value_or(RunState()).iteration;
  const int64_t saves = count_saves(job, done);
  const std::optional<Space> space = space_at(config.save);
  if (saves == 0 || !space) return;

  // A new checkpoint is complete before the oldest is deleted, and the best is never deleted.
  const int64_t beside_kept = 1 + config.keep_best;
  const int64_t earlier = count_prunable(config.save, done);
  const int64_t bytes = bytes_on_disk(job);
  const int64_t capacity = earlier + space->free / bytes;
  int64_t most = earlier + saves + config.keep_best;
  if (config.keep_last) most = std::min(most, *config.keep_last + beside_kept);
  if (most <= capacity) return;

  const bool pruning_helps = capacity > beside_kept;
  if (!pruning_helps) check_disk_space(config.save, "a checkpoint", bytes);
  const bool is_ignored = std::ranges::count(config.launch.ignored_causes, cause::kDiskFull) > 0;
  if (is_ignored && space->free >= bytes) return;
  throw Error(
      Status::kRefused, cause::kDiskFull,
      fmt::format(
          "the run keeps up to {} of {} in {}, whose disk has room for {}; {}free some "
          "space or point --save at another disk. If another program clears them away, "
          "add --ignore-finding disk-full",
          count_of(most, "checkpoint"), human_bytes(bytes), config.save, capacity,
          pruning_helps ? fmt::format("add --keep-last {}, ", capacity - beside_kept) : ""));
}

}  // namespace megalith
