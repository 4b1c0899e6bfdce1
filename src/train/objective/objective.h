// What a run learns. The training loop asks its objective for each step's batch and for each
// evaluation, and knows nothing else of it.
#pragma once

#include "train/evaluate.h"
#include "train/job/job.h"
#include "train/metrics/reporter.h"

namespace megalith {

// By itself this is next-token prediction, for pretraining and supervised fine-tuning. Every rank
// makes the same calls, and those that return false or nothing were interrupted.
class Objective {
 public:
  Objective(const Job& job, StepRunner& runner) : job_(job), runner_(runner) {}
  virtual ~Objective() = default;

  virtual bool prepare() { return true; }  // Before the first step, when the weights are in place.
  // Loads into the runner the batch of the step that follows `state`.
  virtual bool load_step(const RunState& state, int64_t samples);
  virtual void finish_step(StepRecord&) {}  // May correct what is reported of it.
  virtual std::optional<Evaluation> evaluate(Split split, int64_t first, int64_t count);
  // What a checkpoint must hold for the objective, by file name.
  virtual std::map<std::string, std::string> files() const { return {}; }

  const Dataset* data(Split split) const { return data_[size_t(split)]; }  // May be null.

 protected:
  const Job& job_;
  StepRunner& runner_;
  std::array<const Dataset*, 3> data_{job_.train.get(), job_.validation.get(), job_.test.get()};
};

// It must not communicate, since an error on one rank is shared afterwards.
std::unique_ptr<Objective> make_objective(const Job& job, const Model& model, StepRunner& runner);

}  // namespace megalith
