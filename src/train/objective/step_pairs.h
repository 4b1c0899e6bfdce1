// One step's pairs of answers on one rank: it lays them out for op::Dpo, and reads the results.
#pragma once

#include "comm/mesh.h"
#include "data/dataset.h"
#include "model/unit.h"
#include "train/metrics/metric.h"

namespace megalith {

class StepPairs {
 public:
  // `samples` is the most that this rank has in a step.
  StepPairs(Workspace& workspace, float beta, int64_t sequence_length, int64_t micro_batch,
            int64_t samples);

  // For each step, call clear(), let the data set fill each row(), and stage() each micro-batch.
  void clear();
  std::vector<SamplePair>* row(int64_t sample) { return &rows_[sample]; }
  int64_t count() const;
  // `scored_tokens` is as in Batch, and empty if all are scored. `all_pairs` counts those of all
  // ranks.
  void stage(int micro_batch, std::span<const int32_t> scored_tokens, double all_pairs);

  void begin(Queue& queue) const;
  // Returns a Batch::reweigh. The batch's own weights must be 1 or 0.
  std::function<ConstTensor(const Pass&)> take(int micro_batch, Arena& arena, Queue* upload) const;
  // Queues the sum of the metrics over the ranks, and their copy to the host.
  void end(const Mesh& mesh, Queue& queue) const;

  // The tensor and context ranks all find the same, and only one of them reports it.
  static bool reports(const Mesh& mesh) {
    return mesh.place().tensor.index == 0 && mesh.place().context.index == 0;
  }

  // These three are valid once the queue has finished.
  double loss() const { return host_totals_.host<float>()[op::Dpo::kLoss]; }
  Metrics metrics() const;  // Means over the pairs.
  // Writes the log-probabilities of this rank's pairs to [pair ids, 2]. Only the last stage has
  // them.
  void copy_log_probs(std::span<float> by_id) const;

 private:
  int64_t first_of(int micro_batch) const { return micro_batch * room_; }

  float beta_;
  int64_t sequence_length_, micro_batch_;
  int64_t room_;  // For the pairs of one micro-batch.
  std::vector<std::vector<SamplePair>> rows_;
  std::vector<std::vector<int64_t>> ids_;  // By micro-batch.
  Tensor bounds_, reference_, host_share_, host_log_probs_, host_totals_;
  Tensor share_, log_probs_, totals_;  // On the device.
};

}  // namespace megalith
