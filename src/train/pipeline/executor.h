// Executes a pipeline schedule: runs this rank's chunks of the model over a step's micro-batches.
#pragma once

#include "model/model.h"
#include "train/pipeline/schedule.h"
#include "zero/sharded_state.h"

namespace megalith {

// Returns the schedule of one of `layout`'s stages, with each chunk's time estimated from its
// FLOPs.
Schedule schedule_for(const ModelSpec& spec, const Layout& layout, int stage, int micro_batches,
                      bool backward);

// Allocates a step's activation buffers, and performs the schedule's actions in order.
class PipelineExecutor {
 public:
  struct Work {
    const Schedule& schedule;
    int micro_batches;
    bool backward;
    int64_t recomputed;  // How many leading blocks of a chunk use activation recomputation.
    int slots, ports;    // How many to allocate: at least as many as the schedule uses.
    std::function<int64_t(int micro_batch)> tokens;  // The first micro-batch is the largest.
    // Returns a micro-batch in tensors taken from the arena. They are filled only if `upload` is
    // set.
    std::function<Batch(int micro_batch, Arena&, bool upload)> batch;
    Tensor loss, accuracy;                        // [1] fp32. The last stage adds to them.
    std::function<void(const Batch&)> on_scored;  // Optional. The last stage calls it.
  };

  PipelineExecutor(const Model& model, ShardedState& shards, const Work& work);

  // Returns false if it was interrupted. Only a single-rank job stops between micro-batches.
  bool run();

 private:
  struct Port {
    Tensor in, out;  // `out` is reused for the output's gradient, and then alternates with `spare`.
    Tensor spare;
    Tensor leaving;
    // Batch::shared travels beside `in` and `out`, as does its gradient.
    Tensor shared_in, shared_out;
    AsyncWork exchange;
  };
  // One unit's call on one micro-batch. Its saved activations lie in the arena from `mark` on,
  // above its output.
  struct Call {
    int unit;
    Tensor x, y;
    int64_t mark;
    bool kept;  // If false, activations are recomputed, in memory that all micro-batches share.
  };
  struct Slot {
    Batch batch;
    std::vector<Call> calls;
  };

  Tensor fitted(Tensor stream, const Action& action) const;
  Slot lay_out(const Action& action, const Port& port, bool upload) const;
  void add_results(const Batch& batch) const;
  void forward(const Action& action);
  void backward(const Action& action);
  void exchange(const Action& action);
  template <typename Body>
  void call(const Slot& slot, const Call& call, const Body& body) const;

  const Model& model_;
  ShardedState& shards_;
  const Work& work_;
  Queue& queue_;
  Arena& arena_;
  Arena::Scope scope_;
  std::vector<Port> ports_;
  std::vector<Slot> slots_;
  int64_t first_slot_ = 0, slot_bytes_ = 0;  // In the arena.
};

}  // namespace megalith
