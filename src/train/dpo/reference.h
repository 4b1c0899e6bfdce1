// DPO's reference model is the model that the run began from. All that is needed of it is the
// log-probability of each answer, so those are computed before the first step and saved with every
// checkpoint, and no second model is ever held.
#pragma once

#include "train/job/job.h"
#include "train/step_runner.h"

namespace megalith {

// A line that identifies the pairs, and then their log-probabilities as little-endian fp32.
inline constexpr std::string_view kReferenceName = "dpo_reference.bin";

class ReferenceLogProbs {
 public:
  // A resumed run reads them from its checkpoint, and is refused if they are for other pairs.
  explicit ReferenceLogProbs(const Job& job);

  // Does nothing if they are known. Returns false if it was interrupted.
  bool compute(StepRunner& runner, const Mesh& mesh);

  // Returns `data`, with the reference in each of its pairs. Both must outlive the result.
  std::unique_ptr<Dataset> attach(Split split, const Dataset& data) const;
  std::string file() const;

 private:
  std::span<float> of(size_t split) {
    return std::span(values_).subspan(starts_[split], starts_[split + 1] - starts_[split]);
  }

  const Job& job_;
  std::string identity_;
  std::array<size_t, 4> starts_{};  // Of each split's values.
  std::vector<float> values_;       // [pairs, 2]
};

}  // namespace megalith
