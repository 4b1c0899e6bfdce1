// LoRA: y += scale · B·A·dropout(x) beside a frozen matrix, where A and B have a low rank.
// With tensor parallelism, whichever of A and B has the frozen matrix's sharded dimension is
// sharded too. The other is replicated and each rank computes a partial gradient for it. With
// sequence parallelism the replicated matrix sees only this rank's tokens, and the ranks exchange
// the thin low-rank activations.
#pragma once

#include "model/linears.h"
#include "model/unit.h"

namespace megalith {

// What the layers of a unit share as they declare their parameters.
struct LayerContext {
  ParamTable& table;
  const ModelSpec& model;
  std::string prefix;  // Of their names: "blocks.3.".
  // The standard deviations of the initial weights. Projections that write to the residual stream
  // start smaller.
  float input_std, output_std;

  int tensor_ranks() const { return table.layout().tensor; }
  int context_ranks() const { return table.layout().context; }
  // For a parameter that sees only this rank's rows of the residual stream.
  ReductionGroup of_stream() const {
    return summed_over_tensor_ranks(table.layout().sequence_parallel);
  }
};

// The sections of a linear layer that have a name, or all of them.
std::vector<Section> sections_of(const LinearShape& linear, std::string_view name = {});

// The suffixes of an adapter's two parameters, of shapes [rank, in] and [out, rank].
inline constexpr std::string_view kLoraA = ".lora_A", kLoraB = ".lora_B";
// The suffix, after "tokens" or "head", of the rows of trainable tokens: [ids, hidden size].
inline constexpr std::string_view kTrainableRows = ".rows";
bool is_adapter(std::string_view param);
bool is_vocabulary(std::string_view param);
bool trained_with(const LoraSpec& lora, std::string_view param);

// The LoRA adapters on one matrix: none, one for the whole matrix, or one each for some of its
// sections. x, y and their gradients hold what this rank has of them. Where a method takes
// `tokens`, y or dx is this rank's term for those rows of the batch.
// `low` holds each adapter's A·dropout(x) side by side, [all tokens, adapters · rank], and `d_low`
// its gradient. Adapters that see the same x have their A matrices stacked into one matmul.
class Adapters {
 public:
  Adapters(const LayerContext& context, const LinearShape& linear);
  explicit operator bool() const { return !adapters_.empty(); }

  Tensor take_low_rank(const Pass& pass, Arena& arena) const;  // Absent if there are no adapters.

  void project_down(const Pass& pass, ConstTensor x, Tensor low) const;
  Tensor project_up_backward(const Pass& pass, ConstTensor dy) const;  // d_low, in scratch memory.
  // These two write the adapters' term first, and the frozen matmul then adds to it. In the other
  // order, a term below half a unit in the last place of a 16-bit result would be lost. They return
  // false if they have no term for these tokens, and have written nothing.
  bool project_up(const Pass& pass, Partition tokens, ConstTensor low, Tensor y) const;
  bool project_down_backward(const Pass& pass, Partition tokens, ConstTensor d_low,
                             Tensor dx) const;
  void add_gradients(const Pass& pass, ConstTensor x, ConstTensor low, ConstTensor dy,
                     ConstTensor d_low) const;

 private:
  struct Adapter {
    Param a, b;
    int64_t low_column;   // Its first column in `low`.
    int64_t first, rows;  // Its range among this rank's output features.
  };
  // The A matrices of one or more adapters as one matrix, and the columns of `low` that it writes.
  struct Stack {
    ConstTensor a;
    Tensor d_a;
    int64_t low_column;
    Dropout dropout;
  };

  std::vector<Stack> stacks(const Pass& pass, Partition tokens) const;
  // The tokens that the A matrices see on this rank, and those that the B matrices see.
  Partition a_tokens(const Pass& pass) const {
    return by_outputs_ ? pass.local_tokens : Partition();
  }
  Partition b_tokens(const Pass& pass) const {
    return by_outputs_ ? Partition() : pass.local_tokens;
  }

  const LoraSpec& lora_;
  bool by_outputs_;          // Whether the output features are the sharded ones.
  int64_t first_input_ = 0;  // This rank's first input feature.
  std::vector<Adapter> adapters_;
};

}  // namespace megalith
