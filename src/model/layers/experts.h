// A dropless mixture of experts. Every tensor rank routes all the tokens, and holds a part of each
// expert, as it would of an MLP.
#pragma once

#include "model/layers/lora.h"

namespace megalith {

// A linear layer to fp32 logits, and the choice of experts that follows from them.
class Router {
 public:
  // `name` is within the block. `is_partial` says that each tensor rank finds part of the gradient.
  Router(const LayerContext& context, const std::string& name, const ExpertsSpec& spec,
         bool is_partial);
  // The operation, whose tensors are what the backward pass needs.
  op::Route reserve(const Pass& pass, int64_t tokens) const;
  bool is_trained(const Pass& pass) const { return !pass.params.table()[weight_].frozen(); }

  void forward(const Pass& pass, ConstTensor x, const op::Route& route) const;
  // Returns the logits' gradient, in the scratch arena. It reads x only if it is trained.
  ConstTensor backward(const Pass& pass, ConstTensor x, op::RouteBackward through) const;
  void input_gradient(const Pass& pass, ConstTensor d_logits, Tensor dx, bool accumulate) const;

 private:
  ExpertsSpec spec_;
  Param weight_;
};

class Experts {
 public:
  struct Saved {
    op::Route route;
    op::SortByExpert order;
    Tensor projected;  // [tokens · k, this rank's part of an expert's first outputs]
  };

  Experts(const LayerContext& context, int64_t layer);
  Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const { return router_.is_trained(pass); }

  void forward(const Pass& pass, ConstTensor x, const Saved& s, Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy, Tensor dx) const;

 private:
  Tensor take_rows(const Pass& pass, Arena& arena, int64_t width) const {
    return arena.take(pass.type, {pass.batch.size() * spec_.top_k, width});
  }
  void add_losses(const Pass& pass, op::RouteBackward& through) const;

  const ExpertsSpec& spec_;
  ActivationKind activation_;
  int64_t layer_;
  int64_t intermediate_size_;  // This rank's part of an expert's.
  Router router_;
  Param up_, down_;  // The experts' matrices, one below another.
};

}  // namespace megalith
