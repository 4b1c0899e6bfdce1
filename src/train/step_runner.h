// Runs one training or evaluation step on the device. It takes a global batch, returns the loss and
// the gradient norm, and makes the host wait only once.
#pragma once

#include <map>

#include "comm/consensus.h"
#include "data/dataset.h"
#include "train/amax_history.h"
#include "train/choice_bias.h"
#include "train/objective/step_merges.h"
#include "train/objective/step_pairs.h"
#include "train/pipeline/executor.h"

namespace megalith {

struct StepShape {
  int64_t sequence_length = 0;
  int64_t micro_batch = 1;
  int64_t global_batch = 1;  // The largest that a step will have.
  int64_t recomputed = 0;    // How many leading blocks of a chunk use activation recomputation.
  std::vector<int64_t> smaller_batches;  // The earlier global batch sizes of a ramp-up.
  // Whether rows may hold several documents. All rows then use packed kernels.
  bool packed = false;
  std::optional<float> dpo_beta;  // If it is set, the data has pairs and the loss is DPO's.
  float temperature = 1;          // Divides the logits.
  float z_loss = 0;
  std::optional<RouterLosses> router_losses;
  std::optional<DmcRecipe> dmc;
};

// The dropout probabilities of a training step, and the seed and step that key its masks.
struct StepDropout {
  DropoutProbabilities dropout;
  uint32_t seed = 0, step = 0;
};

struct StepResult {
  double loss = 0;       // The mean over the counted tokens.
  double tokens = 0;     // How many tokens the loss counted. With DPO, how many pairs.
  double grad_norm = 0;  // Before clipping; not finite if the update was skipped.
  // The share of the counted tokens whose label was the likeliest, if the loss is a cross-entropy.
  std::optional<double> accuracy;
  Metrics metrics;
};

// For each step, call load_batch(), then either queue_loss() or queue_gradients() and
// queue_update(), then finish(). Every rank makes the same calls and gets the same result. Only
// load_batch() and finish() touch host memory, so the others also run in a dry workspace.
class StepRunner {
 public:
  StepRunner(const Model& model, StepShape shape);

  const StepShape& shape() const { return shape_; }
  Consensus& consensus() { return consensus_; }  // load_batch() calls its vote().
  const StepPairs& pairs() const { return pairs_.value(); }
  WeightGatherer& weights() { return shards_.weights; }
  AmaxHistory& amax_history() { return amax_history_; }

  // Call it before load_batch(). It does nothing unless the shape has DMC.
  void set_dmc_step(const DmcStep& step) {
    if (merges_) merges_->step = step;
  }
  void observe_qkv(QkvObserver observer) { merges_.value().observer = std::move(observer); }

  // Call this whenever the weights have been loaded, initialised or edited.
  void queue_first_weights() { shards_.queue_first_weights(); }

  // Reads this data rank's part of the samples. The loss is divided by `divisor`, or else by the
  // sum of all ranks' weights.
  void load_batch(const Dataset& data, int64_t first, int64_t samples, double loss_scale = 1,
                  std::optional<double> divisor = {});
  // For a dry run, which otherwise has one micro-batch.
  void set_dry_run_micro_batches(int micro_batches) {
    samples_ = micro_batches * shape_.micro_batch;
  }

  // Both return false if they were interrupted; see PipelineExecutor::run().
  bool queue_loss(bool by_sample = false);
  bool queue_gradients(const StepDropout& dropout);
  void queue_update(const Update& update);

  StepResult finish();
  // After queue_loss(true) and finish(): gives the summed loss and the counted tokens of each
  // sample, by its index in the batch. Each token is counted on only one rank.
  void each_sample_loss(
      const std::function<void(int64_t, double loss, double tokens)>& visit) const;
  // Waits for the all-gather of the updated weights, which may still be running after finish().
  void wait_for_transfers();

 private:
  struct Inputs {
    Tensor tokens, labels, positions, first_key, weights;
    Tensor scored_tokens, scored_rows;  // As in Batch.
  };
  struct Scalars {
    Tensor loss_scale, step, norm;
    Tensor sums;  // The loss and the token accuracy, and then any RouterSums.
  };

  RouterSums router_sums(const Scalars& scalars) const;
  int64_t own_samples(int64_t global_batch) const;
  const Schedule& schedule(int64_t samples, bool backward);
  // A micro-batch's range of the staged tokens, and this context rank's part of that.
  Span all_tokens_of(int micro_batch) const;
  Span tokens_of(int micro_batch) const {
    return all_tokens_of(micro_batch).part(model_.mesh().place().context);
  }
  int64_t keep_counted_tokens(int micro_batch) const;
  // If `dropout` is null, these two run a forward pass only.
  Batch take_batch(const StepDropout* dropout, int micro_batch, Arena& arena, bool upload) const;
  bool run(const StepDropout* dropout, bool by_sample = false);

  const Model& model_;
  Workspace& workspace_;
  StepShape shape_;
  ShardedState shards_;
  AmaxHistory amax_history_;
  ChoiceBias choice_bias_;
  Consensus consensus_;
  std::map<std::pair<int64_t, bool>, Schedule> schedules_;

  Inputs staged_;  // This data rank's samples, on the host.
  Tensor losses_;  // Beside `staged_.weights`.
  Scalars host_, device_;
  std::optional<StepPairs> pairs_;
  std::optional<StepMerges> merges_;
  // The number of loaded samples, and the index of the first in the global batch.
  int64_t samples_, first_sample_ = 0;
  double counted_ = 0;
  bool has_run_backward_ = false, has_updated_ = false;
  // How many tokens the head scores in each micro-batch. A dry run scores all.
  std::vector<int64_t> scored_;
  bool packed_ = shape_.packed;  // Whether attention is given each token's first key.
};

}  // namespace megalith
