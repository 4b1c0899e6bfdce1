// Loads checkpoints of every supported format. A load either sets every parameter or fails.
#pragma once

#include "checkpoint/native/run_folder.h"
#include "checkpoint/source.h"
#include "config/flags/lora.h"
#include "hub/models.h"
#include "model/model.h"

namespace megalith {

// An open checkpoint of a model or a run. Its metadata is read at once, and its tensors on demand.
class Checkpoint {
 public:
  // `name` is a checkpoint's folder or file, a folder of checkpoints, or a hub name.
  explicit Checkpoint(const std::string& name, HubFiles needs = HubFiles::kModel,
                      const BaseModel& base_model = {});

  const std::string& format() const { return source_.format; }
  const fs::path& folder() const { return source_.folder; }
  // The folder of the base model: this checkpoint's own, unless it is an adapter.
  const fs::path& base_folder() const {
    return source_.base_folder.empty() ? source_.folder : source_.base_folder;
  }
  std::string base_digest() const;
  // Where its tokenizer would be: an adapter that has none uses its base's.
  fs::path tokenizer_folder() const;
  fs::path side_file(const std::string& name) const;  // An adapter falls back to its base.
  // Also looks in the parent folder, for a Megatron, DeepSpeed or GPT-NeoX checkpoint.
  fs::path tokenizer_nearby() const;
  const ModelConfig& config() const { return source_.config; }
  // What a multimodal checkpoint holds beside its text model. Other checkpoints have none.
  StoredTensors other_towers() const { return source_.other_towers(); }
  std::map<std::string, std::string> other_files() const {
    return config().is_tower ? processor_files(base_folder())
                             : std::map<std::string, std::string>();
  }
  const std::optional<Manifest>& manifest() const { return source_.manifest; }
  // The state of a resumable Megatron, DeepSpeed or GPT-NeoX run: its iteration, consumed_samples
  // and updated_samples. The last two are 0 if its files do not store them.
  const std::optional<RunState>& foreign_state() const { return source_.state; }
  AdamState foreign_adam(const ParamTable& table) const { return source_.adam(table); }
  // Such a run's stored args by name, as Python prints them: "True", "None", "0.1".
  const std::map<std::string, std::string>& arguments() const { return source_.arguments; }

  // Returns a LazyTensor for each parameter, after verifying the checksums, which the ranks of a
  // job divide among them. The table may have a larger vocabulary, and new adapters, which get an
  // empty LazyTensor.
  Weights weights(const ParamTable& table, Partition rank = {}) const;
  // The same with no checksums, for a look at a few rows before they are loaded.
  Weights unchecked_weights(const ParamTable& table) const;
  // The weights of an adapter's base model, without verifying checksums.
  Weights base_weights(const ParamTable& table) const { return source_.base_weights(table); }
  // Adam's moments, and the fp32 master weights if there are any. Requires a manifest.
  std::map<Role, Weights> optimizer_state(const ModelSpec& spec, const ParamTable& table,
                                          Partition rank = {}) const;

  // Its own files have matched their checksums, so loading need not read them twice.
  void set_verified() { is_verified_ = true; }

  // The seed is for new adapters.
  void load_weights(const Model& model, uint32_t seed = 0) const;
  // Loads the weights, their fp32 master weights and Adam's moments. Requires a manifest.
  void load_training_state(const Model& model) const;

 private:
  Source source_;
  bool is_verified_ = false;
};

// A parameter whose LazyTensor is empty is initialised from `seed`.
void load_weights(const Weights& weights, const Model& model, uint32_t seed = 0);

// The parameters of a whole model, with no memory behind them.
ParamTable table_of(const ModelSpec& spec);

// Maps weights from one table to another. New rows of the vocabulary start as the mean of the old
// rows, so that the model gives the new tokens little probability and does not change otherwise.
Weights carry_over(const Weights& weights, const ParamTable& from, const ParamTable& to);

// Lists the state in the optimizer's files, which hold a tensor "PREFIX.NAME" for each entry and
// each parameter. Adapters and fp32 runs store no master weights, since their weights are fp32
// already.
inline std::vector<StateTensor> saved_state(const ParamTable& table, bool with_masters) {
  std::vector<StateTensor> state = table.optimizer_state();
  if (with_masters) state.insert(state.begin(), {Role::kMaster, "master"});
  return state;
}

}  // namespace megalith
