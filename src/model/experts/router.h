// A linear layer to fp32 logits, the choice of experts that follows from them, and the losses that
// keep the experts balanced.
#pragma once

#include "model/layers/lora.h"

namespace megalith {

// The name, within a block, of the bias that sways the choice of experts.
inline constexpr std::string_view kChoiceBias = "experts.choice_bias";

class Router {
 public:
  struct Saved {
    Tensor logits;
    // These have room for the tokens of each of some ranks, of which this one writes its own part.
    Tensor chosen, weights;
    Partition own;
  };

  // `name` is within the block. If the router has a `layer`, training adds that layer's losses.
  Router(const LayerContext& context, const std::string& name, const ExpertsSpec& spec,
         ReductionGroup reduction, std::optional<int64_t> layer = {});
  Saved reserve(const Pass& pass, int64_t tokens, Partition own = {}) const;
  bool is_trained(const Pass& pass) const { return !pass.params.table()[weight_].frozen(); }

  void forward(const Pass& pass, ConstTensor x, const Saved& s) const;
  // Adds to dx. It reads x only if it is trained.
  void backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor d_weights,
                Tensor dx) const;

 private:
  op::Route route(const Pass& pass, const Saved& s) const;
  op::CountChoices count_loads(const Pass& pass, const op::Route& routed, int64_t layer) const;

  ExpertsSpec spec_;
  std::optional<int64_t> layer_;
  Param weight_, bias_, choice_bias_, factors_;
};

}  // namespace megalith
