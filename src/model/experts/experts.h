// A dropless mixture of experts. Every tensor rank routes all the tokens, and holds a part of each
// expert, as it would of an MLP. Expert ranks each hold some of the experts. They gather each
// other's tokens and sum their results, so no size of a message or a buffer depends on the routing.
#pragma once

#include "model/experts/grouped_linear.h"
#include "model/experts/router.h"

namespace megalith {

class Experts {
 public:
  // One turn's sorted rows, and the first matmul's result for them.
  struct Projected {
    op::SortByExpert order;
    Tensor values;
  };
  struct Saved {
    Router::Saved router;
    Projected projected;  // Absent if it is recomputed.
  };
  struct Inputs {
    ConstTensor experts;
    ConstTensor router;  // Absent if it reads the same.
  };

  Experts(const LayerContext& context, int64_t layer);
  Saved reserve(const Pass& pass) const;
  bool needs_input(const Pass& pass) const { return up_.is_trained(pass) || !saves_projection(); }

  void forward(const Pass& pass, const Inputs& x, const Saved& s, Tensor y) const;
  void backward(const Pass& pass, const Inputs& x, const Saved& s, ConstTensor dy, Tensor dx,
                Tensor d_router_x) const;

 private:
  // Room for any routing is this many times the rows of a balanced one.
  int64_t headroom() const {
    return ceil_div(share_.count * std::min(spec_.top_k, share_.size(spec_.count)), spec_.top_k);
  }
  bool saves_projection() const { return headroom() <= 2; }
  int turns(const Pass& pass) const;

  Projected take_projected(const Pass& pass, Arena& arena, ConstTensor chosen) const;
  void project(const Pass& pass, ConstTensor x, Tensor sorted_x, const Projected& projected) const;
  op::ExpertActivation activation(const Pass& pass, const Projected& projected,
                                  ConstTensor weights) const;
  void run_turn(const Pass& pass, const Saved& s, Partition turn, ConstTensor x, Tensor y) const;
  void run_turn_backward(const Pass& pass, const Saved& s, Partition turn, ConstTensor x,
                         ConstTensor dy, Tensor dx, Tensor d_weights) const;

  const ModelSpec& model_;
  const ExpertsSpec& spec_;
  ActivationKind activation_;
  Partition share_;            // Of the experts.
  int64_t intermediate_size_;  // This rank's part of an expert's.
  Router router_;
  GroupedLinear up_, down_;
};

}  // namespace megalith
