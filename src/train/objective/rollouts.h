// Rollouts: completions that the model in training samples, and the rows that train on them.
#pragma once

#include "data/examples/best_fit.h"
#include "data/prompt_set.h"
#include "train/job/job.h"

namespace megalith {

struct Rollout {
  const PromptRow* prompt = nullptr;
  RandomKey key;
  std::vector<int32_t> ids;  // The prompt's, and then the completion's with its end token.
  bool is_truncated = false;
  float advantage = 0;

  std::span<const int32_t> completion() const { return std::span(ids).subspan(prompt->ids.size()); }
};

// Completes this rank's rollouts with the weights as they are now. Every rank calls it, and it
// returns false if they were interrupted.
bool sample_rollouts(const Job& job, const Model& model, StepRunner& runner,
                     std::span<Rollout> rollouts);

// This rank's rollouts, packed into rows. A completion's tokens have its advantage as their weight.
// One whose advantage is 0 has no gradient, and is left out.
class RolloutRows final : public Dataset {
 public:
  RolloutRows(std::span<const Rollout> rollouts, int64_t length, bool on_gpu);

  int64_t size() const override { return rows_; }
  int64_t samples_per_epoch() const override { return rows_; }
  // Adds empty rows. Every rank must have equally many, and finds its own at any multiple of that.
  void pad_to(int64_t rows) { rows_ = rows; }
  void read(int64_t index, const Sample& sample) const override;

 private:
  std::vector<const Rollout*> longest_first_;
  Packing packing_;
  int64_t rows_ = 0;
  bool on_gpu_;
};

}  // namespace megalith
