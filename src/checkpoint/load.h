// Loading is all or an error.
#pragma once

#include "checkpoint/config_json.h"
#include "checkpoint/manifest.h"
#include "formats/hub.h"
#include "model/model.h"

namespace megalith {

// A Hugging Face model or one of our checkpoints, with all read but its tensors.
class Checkpoint {
 public:
  // `name` is a model's folder, a folder of iter_ folders, a safetensors file or a hub name.
  explicit Checkpoint(const std::string& name, HubFiles needs = HubFiles::kModel);

  const fs::path& folder() const { return folder_; }
  const ModelConfig& config() const { return config_; }
  const std::optional<Manifest>& manifest() const { return manifest_; }
  const std::optional<RunState>& foreign_state() const { return foreign_state_; }

  void load_weights(const Model& model) const;
  // The weights with their fp32 masters and Adam's moments. It takes a manifest.
  void load_training_state(const Model& model) const;

 private:
  fs::path folder_, weights_;
  ModelConfig config_;
  std::optional<Manifest> manifest_;
  std::optional<RunState> foreign_state_;
};

// The optimizer's files hold a tensor "PREFIX.NAME" for each of these and each parameter. An fp32
// run saves no masters, since they are its weights.
inline constexpr std::pair<Role, std::string_view> kOptimizerTensors[] = {
    {Role::kMaster, "master"}, {Role::kMean, "exp_avg"}, {Role::kVariance, "exp_avg_sq"}};

}  // namespace megalith
