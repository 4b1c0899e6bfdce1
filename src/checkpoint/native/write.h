// Writes the files of one checkpoint. They hold unsharded tensors, so they do not depend on the
// parallel layout.
#pragma once

#include "checkpoint/hf/config_json.h"
#include "checkpoint/native/manifest.h"
#include "checkpoint/reshard/shard_gatherer.h"
#include "comm/consensus.h"
#include "formats/safetensors.h"
#include "model/model.h"

namespace megalith {

// Named as one of the optimizer's files, since it is checked, and may be deleted, along with them.
inline constexpr std::string_view kAmaxHistoryName = "optimizer_amax.safetensors";

struct CheckpointContents {
  const Model& model;
  const ModelConfig& config;
  std::map<std::string, std::string> side_files;  // The tokenizer's and the like, by name.
  Manifest manifest;                              // write_checkpoint() fills in its `files`.
  bool with_optimizer = true;
  std::string amax_history;  // The file of FP8's delayed scaling, if the run has one.
  const StoredTensors* other_towers = nullptr;  // Rank 0 copies them beside the weights.
  int64_t file_bytes = kUsualFileBytes;
};

int64_t checkpoint_bytes(const ModelSpec& spec, DType type, bool with_optimizer);
// The tensors of each parameter that a checkpoint holds.
std::vector<Role> saved_roles(const Model& model, bool with_optimizer);

// Every rank calls this. The tensor files are dealt out to ranks that write side by side. When it
// returns, all is synced; if any rank fails, all throw.
void write_checkpoint(const fs::path& folder, CheckpointContents contents, ShardGatherer& gatherer,
                      Consensus& consensus);

}  // namespace megalith
