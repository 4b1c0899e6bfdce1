// Turns a training run's flags into a model config, a recipe and data sets. Nothing runs on the
// device, which is only asked for its properties.
#pragma once

#include <chrono>

#include "checkpoint/load.h"
#include "checkpoint/native/save.h"
#include "comm/world.h"
#include "config/dialects/resolution.h"
#include "data/order/blend.h"
#include "train/job/default_save.h"
#include "train/memory/memory_plan.h"

namespace megalith {

class PackedExamples;
class TuningSetup;

// Everything that a training run needs before it allocates memory.
struct Job {
  // How far the job is prepared. kPlan stops at the model config and the recipe, and opens no text,
  // weights or --save. kPrint does not need a tokenizer either. kDryRun is kPlan with the data
  // opened. kCheck is kDryRun that also requires the weights and inspects --save.
  enum class Purpose { kTrain, kCheck, kDryRun, kPlan, kPrint };

  // Every rank of the world calls this. If a device is given, the defaults are chosen to suit it.
  Job(const Settings& typed, World& world, Purpose purpose = Purpose::kTrain,
      const Backend* device = nullptr);
  explicit Job(const Settings& typed) : Job(typed, alone()) {}

  bool resumes() const { return source && source->manifest() && !takes_only_weights_; }
  // Whether it continues another trainer's run.
  bool takes_over_a_run() const {
    return source && source->foreign_state() && !takes_only_weights_;
  }
  // The state of the run that this one continues, which may have been another trainer's.
  std::optional<RunState> earlier_state() const;

  // The samples that it has consumed already.
  int64_t first_sample() const { return earlier_state().value_or(RunState()).consumed_samples; }

  // Whether it trains a loaded model on examples, or trains adapters.
  bool is_fine_tuning() const {
    return source && (config.data.kind == DataKind::kExamples || model.spec.lora);
  }
  bool on_gpu() const;
  std::string gpu_precision() const;  // The default there: "bf16" or "fp16".
  // Sets a flag as if the user had given it, so that checkpoints store it. Returns false if another
  // flag already decides the same setting.
  bool assume(const std::string& flag, const Values& values, const std::string& origin);

  MemoryPlanInput plan_input() const;

  std::chrono::system_clock::time_point started = std::chrono::system_clock::now();
  World& world;
  Purpose purpose;
  std::string key;   // Its job_key.
  Resolution given;  // The command line and its config files.
  bool has_config_files;
  Settings settings;  // The same, plus the settings of a resumed checkpoint.
  RunConfig config;
  Settings earlier_settings;         // A resumed checkpoint's, with absolute paths.
  Settings stored_settings;          // What this run's checkpoints will store.
  std::optional<Checkpoint> source;  // --load
  std::optional<DefaultSave> default_save;
  std::optional<SaveFolder> destination;
  std::unique_ptr<Tokenizer> tokenizer;
  std::map<std::string, std::string> side_files;  // Saved beside the weights.
  std::optional<HeldTensors> other_towers;  // On rank 0, which saves them beside a whole model.
  ModelConfig model;
  Recipe recipe;
  std::optional<Recipe> earlier_recipe;  // A resumed checkpoint's, on one rank.
  std::optional<LrRestart> lr_restart;

  std::unique_ptr<Dataset> train, validation, test;           // The last two may be null.
  Blend *train_blend = nullptr, *validation_blend = nullptr;  // The same, if they are documents.
  OrderBytes order_bytes;                                     // Of all three.
  std::string data_digest, base_digest;                       // As in the Manifest.
  // "HASH SAMPLESxLENGTH", which is equal for runs whose validation losses can be compared.
  std::string validation_digest;
  std::string train_size;                            // The size of the training data, in words.
  int64_t validation_samples = 0, test_samples = 0;  // In one evaluation.
  bool validates_in_full = false;  // Each evaluation is one whole pass over the documents.
  std::string sample_prompt;       // The prompt of one example, if the data has prompts.
  bool chats = false;              // Whether the data is rendered with a chat template.
  // The source of the data sets: either examples or a corpus. A corpus is kept only for a dry run.
  std::array<std::shared_ptr<const PackedExamples>, 3> examples;
  std::unique_ptr<const Corpus> corpus;
  std::set<std::string> unread_fields;
  std::vector<int32_t> stop_tokens;  // For GRPO, whose data sets are PromptSets.

  bool needs_weights() const { return purpose == Purpose::kTrain || purpose == Purpose::kCheck; }
  bool opens_data() const { return needs_weights() || purpose == Purpose::kDryRun; }

 private:
  bool plans() const { return purpose != Purpose::kTrain; }
  void prepare();
  void open_source();
  void open_its_tokenizer(bool needs_none);
  void open_destination();
  void save_by_default();
  // These are in model_choice.cc.
  void open_model_config();
  void choose_fresh_model(TuningSetup& tuning);
  void choose_adapters(ModelSpec& spec, const ModelConfig& base) const;
  void choose_model(TuningSetup& tuning);
  void choose_recipe(const ModelSpec& spec, const TuningSetup& tuning);
  // These two depend on the device; see device_defaults.cc.
  void choose_precision();
  void choose_micro_batch();
  // These are in documents.cc.
  std::unique_ptr<const Corpus> open_corpus(const DataConfig& data, const ModelSpec& spec);
  const Corpus& documents(const ModelSpec& spec);
  const Corpus& earlier_corpus();
  void open_documents();
  std::optional<BlendState> earlier_blend();
  BlendState continue_blend(BlendState first);
  void keep_held_out_data(const BlendState& earlier, const BlendState& now);
  void measure_orders();
  void prepare_orders();

  std::optional<DataCache> cache_;
  std::unique_ptr<const Corpus> earlier_corpus_;  // Only if it differs from `corpus`.
  std::vector<Blend*> blends_;
  std::optional<ModelConfig> fresh_;  // From --model-config, if no weights are loaded.
  fs::path fresh_folder_;             // Where its tokenizer may be.
  const Backend* device_;
  bool takes_only_weights_ = false, continues_its_own_ = false;
};

}  // namespace megalith
