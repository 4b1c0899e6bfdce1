// The part of preparing a Job that is specific to GRPO: its defaults, its rewards and its prompts.
#pragma once

#include "data/examples/example_file.h"
#include "data/prompt_set.h"
#include "train/job/job.h"

namespace megalith {

// TuningSetup calls these methods in the order in which they are declared.
class GrpoSetup {
 public:
  using Assume = std::function<void(const std::string& flag, const Values& values)>;
  GrpoSetup(Job& job, Assume assume);

  ExampleNotes read(const ExampleEncoder& encoder, int64_t vocab_size, int64_t context);
  // read() calls this with the prompts' lengths. A plan that has no prompts calls it with none.
  void choose_lengths(std::vector<int32_t> prompts, int64_t context);
  bool has_validation() const { return !splits_.rows[1].empty(); }
  // Gives the job its data sets.
  void serve(const ExampleEncoder& encoder);

 private:
  void check_rewards() const;
  void leave_out_long_prompts(size_t split);

  Job& job_;
  Assume assume_;
  std::vector<RewardSpec> rewards_;
  PromptSplits splits_;
};

}  // namespace megalith
