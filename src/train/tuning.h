// What examples add to the preparation of a Job: their own defaults, and their rows.
#pragma once

#include "data/packing.h"
#include "train/job.h"

namespace megalith {

// Job calls these in the order that they are declared. Each does what the data calls for, which for
// documents is mostly nothing.
class Tuning {
 public:
  // Tells examples from documents. `adapts`: the run trains adapters.
  Tuning(Job& job, bool adapts);

  bool has_examples() const { return job_.config.data.kind == DataKind::kExamples; }
  bool can_read() const { return has_examples() && look_.seen; }
  bool has_only_ids() const { return has_examples() && look_.only_ids; }

  // --add-special-tokens. Returns how many ids are new.
  int64_t add_special_tokens();
  // Reads and packs the examples, and fills in the flags that depend on them. A plan goes without
  // examples that it cannot read.
  void read(int64_t vocab_size, int64_t context, std::span<const int32_t> end_tokens);
  // Once there is a recipe.
  void finish_defaults();
  // Gives the job its data sets, and the files to save the template and the end token in.
  void serve();

 private:
  bool plans() const { return job_.purpose != Job::Purpose::kTrain; }
  void assume(const std::string& flag, const Values& values);
  void pack(ExampleFiles files, int64_t context);
  void end_generation_at(int32_t token);

  Job& job_;
  FirstLook look_;
  Values assumed_;
  std::optional<ExampleEncoder> encoder_;
  bool has_messages_ = false, has_text_ = false;
  std::array<std::optional<PackedExamples>, 3> splits_;
};

}  // namespace megalith
