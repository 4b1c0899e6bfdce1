// Loading is all or an error.
#pragma once

#include "checkpoint/run_folder.h"
#include "checkpoint/source.h"
#include "formats/hub.h"
#include "model/model.h"

namespace megalith {

// A model or a run in any format that we read, with all read but its tensors.
class Checkpoint {
 public:
  // `name` is a checkpoint's folder or file, a folder of checkpoints, or a hub name.
  explicit Checkpoint(const std::string& name, HubFiles needs = HubFiles::kModel);

  const std::string& format() const { return source_.format; }
  const fs::path& folder() const { return source_.folder; }
  const ModelConfig& config() const { return source_.config; }
  const std::optional<Manifest>& manifest() const { return manifest_; }
  // Of a Megatron, DeepSpeed or GPT-NeoX run that can go on: its iteration, consumed_samples and
  // updated_samples. The last two are 0 where its files do not say.
  const std::optional<RunState>& foreign_state() const { return source_.state; }
  // Such a run's stored args by name, as Python prints them: "True", "None", "0.1".
  const std::map<std::string, std::string>& arguments() const { return source_.arguments; }

  // Where each parameter lies in the files. The ranks of a job share the work of the checksums.
  Weights weights(const ParamTable& table, Share rank = {}) const;

  void load_weights(const Model& model) const;
  // The weights with their fp32 masters and Adam's moments. It takes a manifest.
  void load_training_state(const Model& model) const;

 private:
  Source source_;
  std::optional<Manifest> manifest_;
};

// The parameters of a whole model, with no memory behind them.
ParamTable table_of(const ModelSpec& spec);

// The optimizer's files hold a tensor "PREFIX.NAME" for each of these and each parameter. An fp32
// run saves no masters, since they are its weights.
inline constexpr std::pair<Role, std::string_view> kOptimizerTensors[] = {
    {Role::kMaster, "master"}, {Role::kMean, "exp_avg"}, {Role::kVariance, "exp_avg_sq"}};

}  // namespace megalith
