// A model is a list of units: the embedding, the transformer blocks and the LM head. A unit owns no
// memory. Each call is handed all the tensors that it touches, so the caller decides where weights
// live and which activations are saved for the backward pass.
#pragma once

#include "comm/mesh.h"
#include "model/fp8.h"
#include "params/store.h"

namespace megalith {

// What generation keeps for one layer: pages of keys and values, or Gated DeltaNet's state.
struct LayerCache {
  PagedCache pages;
  Tensor history, states;  // Of op::Convolution and of op::DeltaSteps.
};

// The KV cache as a forward pass sees it.
struct CacheView {
  std::span<const LayerCache> layers;
  TokenSlots token_slots;
  std::optional<Dmc> dmc;
  Tensor counts, rings;  // The state of op::MergeRuns, for all layers, one after another.
};

// As op::Rotary takes them.
struct RotaryTables {
  ConstTensor table, query_table;
};

// Delayed scaling's tensors, which have an entry for each FP8 weight's input and then one for its
// output's gradient. Evaluation has neither.
struct DelayedAmax {
  static constexpr int64_t kPerWeight = 2;
  ConstTensor amax;  // What to scale for. If it is absent, each tensor is measured.
  Tensor seen;       // The largest magnitudes so far in this step.
};

// What training adds to the loss for each layer that has experts; see op::RouteBackward.
struct RouterLosses {
  // The tokens whose choices make up the experts' loads. A step's are those so far, on all ranks.
  enum class Loads { kOfSequence, kOfMicroBatch, kOfStep };

  float balance = 0, z = 0;
  Loads loads = Loads::kOfSequence;
  float bias_rate = 0;  // How far a step moves the experts' choice bias.
};

// Where a step sums each layer's balance loss, and counts the tokens that chose each expert.
struct RouterSums {
  static constexpr int64_t kAligned = 64;
  static int64_t size_for(const ModelSpec& spec) {
    const std::optional<ExpertsSpec> experts = spec.first_experts();
    return experts ? spec.layers() * (kAligned + 2 * round_up(experts->count, kAligned)) : 0;
  }

  Tensor all;  // [size_for(the model)] fp32
  int64_t layers = 0;

  Tensor balance_loss(int64_t layer) const { return of(layer).slice(0, 1); }
  Tensor counts(int64_t layer, int64_t experts) const { return of(layer).slice(kAligned, experts); }
  Tensor loads_so_far(int64_t layer, int64_t experts) const {  // For Loads::kOfStep.
    return of(layer).slice(kAligned + round_up(experts, kAligned), experts);
  }
  Tensor of(int64_t layer) const { return all.part({int(layer), int(layers)}); }
};

// What a micro-batch needs to be trained for Dynamic Memory Compression. In the first stage it has
// only `fade`, and in the later ones the other tensors. The scalars are [1] fp32.
struct DmcBatch {
  ConstTensor fade;  // Multiplies the channels that will hold the logits.
  Dmc settings;
  float temperature = 1;
  // As in op::SoftMerge and op::SoftMergeBackward. `counts` is for the whole global batch.
  ConstTensor counted, target, weight;
  Tensor counts;
  std::function<void(int64_t layer, ConstTensor qkv)> observe;  // Optional, in the first stage.

  bool merges() const { return bool(counts); }
};

struct Pass;

// A micro-batch: token ids, attention boundaries, labels and loss weights. Tensors are [tokens] and
// on the device unless noted. The context ranks each take an equal run of its tokens, in order, and
// only `first_key` then covers them all.
struct Batch {
  int64_t sequence_length = 0;
  ConstTensor tokens, positions;
  ConstTensor first_key;       // Absent if every token sees its whole sequence so far.
  ConstTensor host_first_key;  // The same, on the host.

  // The head computes logits only for the tokens that the loss counts. The next two tensors are
  // absent if it scores every token.
  ConstTensor scored_tokens;  // [scored] int32: each scored token's index, or -1 for padding.
  ConstTensor scored_rows;    // [tokens] int32: each token's row among the scored, or -1.
  ConstTensor labels;         // [scored], as are the next two.
  ConstTensor weights;        // Already divided by the counted tokens of the global batch.
  Tensor losses;              // The head writes each token's weighted loss here.
  Tensor correct;             // And its weight here, if its label was the likeliest. Optional.
  float temperature = 1;      // Divides the logits.
  float z_loss = 0;
  // For a loss that is a function of the tokens' log-probabilities. It is called when `losses` has
  // been written, and returns the weights with which a cross-entropy has that loss's gradient.
  std::function<ConstTensor(const Pass&)> reweigh;

  // [tokens, SharedColumns::width]: activations that a unit leaves for later ones, beside the
  // residual stream, and their gradient. Most models have none.
  Tensor shared, d_shared;

  // For training.
  ConstTensor loss_scale;
  DropoutProbabilities dropout;
  bool training = false;  // Whether adapters apply their dropout.
  uint32_t seed = 0;
  ConstTensor step;         // [1] int32, which keys the dropout.
  int64_t first_token = 0;  // The first token's index in the global batch.
  DelayedAmax delayed;
  RouterLosses router_losses;  // They apply only if there are sums.
  RouterSums router_sums;
  DmcBatch dmc;

  const CacheView* cache = nullptr;  // For generation.

  int64_t size() const { return tokens.size(); }
};

// The context of one forward or backward call to one unit.
struct Pass {
  Queue& queue;
  const Mesh& mesh;
  Group& tensor;           // The mesh's.
  Partition local_tokens;  // The tokens whose rows of the residual stream this rank holds.
  bool overlap;
  const ParamStore& params;
  const Batch& batch;
  RotaryTables rotary;  // This unit's, if it has any.
  DType type;
  const std::optional<Fp8Settings>& fp8;
  // Holds the activations saved for the backward pass. That pass gets the arena rewound to where
  // the forward pass found it, and so finds the same tensors by taking them in the same order.
  Arena& slot;
  Arena& scratch;

  void run(const Op& op) const { queue.run(op); }
  Partition context() const { return mesh.place().context; }
  int64_t all_tokens() const { return batch.size() * context().count; }  // Of all context ranks.
  Tensor keep(int64_t width) const { return slot.take(type, {batch.size(), width}); }
  Tensor temporary(int64_t width) const { return scratch.take(type, {batch.size(), width}); }
  // transformers rounds some constants to the model's type, and the weights were trained so.
  float rounded(double constant) const {
    const auto wide = float(constant);
    return type == DType::kBF16  ? from_bf16(to_bf16(wide))
           : type == DType::kF16 ? from_f16(to_f16(wide))
                                 : wide;
  }
  // Returns factor · x in the scratch arena, or x itself if the factor is 1.
  ConstTensor scaled(float factor, ConstTensor x) const {
    if (factor == 1) return x;
    const Tensor out = scratch.take_like(x);
    run(op::Scale{x, out, factor});
    return out;
  }
  Shape residual_shape(int64_t width) const { return {local_tokens.size(batch.size()), width}; }

  Dropout dropout(double p, int64_t site) const {
    return {.p = float(p),
            .key = {.seed = batch.seed, .site = uint32_t(site)},
            .first_token = batch.first_token,
            .step = batch.step};
  }
  Dropout stream_dropout(double p, int64_t site) const {
    Dropout own = dropout(p, site);
    own.first_token += local_tokens.first(batch.size());
    return own;
  }
  // Returns dropout(x) in the scratch arena, or x itself if dropout is off. Applied to a gradient,
  // it is dropout's backward pass.
  ConstTensor dropped(Dropout dropout, ConstTensor x) const {
    if (!dropout) return x;
    const Tensor out = scratch.take_like(x);
    run(op::DropoutAdd{.branch = x, .dropout = dropout, .out = out});
    return out;
  }
};

// The embedding, a block or the head. x, y and their gradients are the residual stream: [local
// tokens, hidden size]. The embedding has no x, and the head no y.
class Unit {
 public:
  virtual ~Unit() = default;

  // Takes from the slot the memory that a forward pass would save there, without computing.
  virtual void reserve_activations(const Pass&) const {}

  virtual void forward(const Pass& pass, ConstTensor x, Tensor y) const = 0;
  // Overwrites dx, and adds to the gradients of the weights.
  virtual void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const = 0;
};

}  // namespace megalith
