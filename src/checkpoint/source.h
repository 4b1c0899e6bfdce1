// What the reader of each checkpoint format returns: the metadata, and lazy access to the tensors.
#pragma once

#include "checkpoint/hf/config_json.h"
#include "checkpoint/hf/other_towers.h"
#include "checkpoint/locate.h"
#include "checkpoint/native/manifest.h"
#include "checkpoint/reshard/lazy_tensor.h"

namespace megalith {

// The Adam state that another trainer saved.
struct AdamState {
  Weights exp_avg, exp_avg_sq;
  Weights masters;  // Empty if the checkpoint has no copy more precise than its weights.
  // Adam's step count, which may differ from the run's count of updates.
  std::optional<int64_t> steps;
  std::optional<LossScale> loss_scale;  // Set only for dynamic loss scaling.
};

struct Source {
  std::string format;  // In words: "Megatron, TP 2 x PP 2".
  fs::path folder;
  ModelConfig config;
  std::optional<RunState> state;                 // Of another program's run.
  std::map<std::string, std::string> arguments;  // Its stored args, as Python prints them.
  std::function<Weights(const ParamTable&)> weights;
  // Set whenever `state` is. It refuses, with the reason, if the files lack part of Adam's state.
  std::function<AdamState(const ParamTable&)> adam;
  fs::path base_folder;  // For an adapter, its base model's folder.
  // For an adapter, the base model's own weights, even those that the adapter replaces.
  std::function<Weights(const ParamTable&)> base_weights;
  // For a multimodal checkpoint, the tensors that are not the text model's.
  std::function<StoredTensors()> other_towers = [] { return StoredTensors(); };
  std::optional<Manifest> manifest, base_manifest;
};

Source read_megatron(const Location& location);
Source read_torch_dist(const fs::path& folder);
Source read_deepspeed(const fs::path& folder);

}  // namespace megalith
