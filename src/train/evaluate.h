// Computes the loss on held-out data, during training and for the `eval` command.
#pragma once

#include "train/step_runner.h"

namespace megalith {

struct Evaluation {
  double loss = 0;
  int64_t tokens = 0;
  std::vector<double> compression_by_layer;  // With DMC.
  double compression = 1;
  std::optional<double> accuracy;  // These two are as in StepResult.
  Metrics metrics;
  Metrics loss_by_source;  // For a blend: the sources that these samples drew on.

  double perplexity() const { return std::exp(loss); }
};

// Returns the mean loss over `count` samples from `first`, without dropout, or nullopt if the
// evaluation is interrupted.
std::optional<Evaluation> evaluate(StepRunner& runner, const Dataset& data, int64_t first,
                                   int64_t count);

// Returns a StepRunner for the start-up check's miniature model, with a batch of made-up tokens
// loaded in rows like the job's.
StepRunner make_self_check_runner(const Model& model, const StepShape& job);

}  // namespace megalith
