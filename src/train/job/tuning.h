// The part of preparing a Job that is specific to fine-tuning on examples: choosing their defaults,
// and reading and packing them.
#pragma once

#include "data/data_kind.h"
#include "data/examples/packing.h"
#include "train/job/grpo_setup.h"

namespace megalith {

// Job calls these methods in the order in which they are declared. When the data is plain
// documents, most of them do nothing.
class TuningSetup {
 public:
  // Detects whether the data is examples or documents. `adapts` says that the run trains adapters.
  TuningSetup(Job& job, bool adapts);

  bool has_examples() const { return job_.config.data.kind == DataKind::kExamples; }
  bool can_read() const { return has_examples() && look_.seen; }
  bool has_only_ids() const { return has_examples() && look_.only_ids; }

  void choose_loss_scale();  // Once the precision is known.
  // --add-special-tokens. Returns how many ids are new.
  int64_t add_special_tokens();
  // Reads and packs the examples, and fills in the flags that depend on them. `plan` continues
  // without the examples if it cannot read them.
  void read(int64_t vocab_size, int64_t context, std::span<const int32_t> end_tokens);
  // The distinct ids in the training examples, in order, and those of them that the loss counts.
  std::vector<int32_t> tokens_used() const { return notes_.tokens_used; }
  std::vector<int32_t> tokens_counted() const { return notes_.tokens_counted; }
  std::optional<int32_t> end_of_turn() const;  // If they are chats.
  // Sets the defaults that depend on the recipe.
  void finish_defaults();
  // Gives the job its data sets, and the side files that save the chat template and the end token.
  void serve();
  std::string validation_digest() const;  // Of the files that the validation examples come from.
  // Deletes the examples that earlier starts cached under --save and that this start has not used.
  // Call it once the job has passed its checks.
  void prune_cache() const;

 private:
  bool plans() const { return !job_.opens_data(); }
  void assume(const std::string& flag, const Values& values);
  void set_up_dpo();
  void open_encoder(std::span<const int32_t> end_tokens);
  void open_cache();
  void serve_examples();
  void pack(ExampleSplits splits, int64_t context);
  void end_generation_at(int32_t token);

  Job& job_;
  bool adapts_;
  DataPreview look_;
  Values assumed_;
  std::optional<ExampleEncoder> encoder_;
  std::optional<ExampleCache> cache_;
  ExampleNotes notes_;
  std::optional<GrpoSetup> grpo_;
};

}  // namespace megalith
