// A model that is being scored row by row, through the generation engine.
#pragma once

#include "checkpoint/load.h"
#include "data/examples/encoder.h"
#include "eval/config.h"
#include "eval/scores.h"
#include "infer/engine.h"

namespace megalith {

class ScoredModel {
 public:
  // The config's `load` names it. Its weights are not loaded yet.
  ScoredModel(const EvalConfig& config, const Checkpoint& checkpoint, Backend& backend);

  // Loads the weights, and runs `count` requests of up to `positions` tokens, a few at a time.
  // `start` fills in a request, apart from its `end`.
  void run(int64_t count, int64_t positions, const std::function<void(int64_t, Request&)>& start,
           const std::function<void(int64_t, const Request&)>& done) const;

  // Warns of the rows that have no scores, or refuses if that is all of them.
  void report_long_rows(const ModelScores& scores, std::string_view way_out) const;

  const EvalConfig& config;
  const Checkpoint& checkpoint;
  Backend& backend;
  const int64_t context;
  const std::unique_ptr<Tokenizer> tokenizer;
  const ExampleEncoder encoder;
};

}  // namespace megalith
