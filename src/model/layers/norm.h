// Norms on the residual stream, and on heads.
#pragma once

#include "model/layers/lora.h"

namespace megalith {

// LayerNorm or RMSNorm. Only `stats`, two numbers for each token, is saved for the backward pass,
// because y is cheap to recompute.
class Norm {
 public:
  Norm(const LayerContext& context, const std::string& name, const NormSpec& spec);
  static Tensor reserve_stats(const Pass& pass);

  void forward(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const;
  // Computes the residual sum `add.out` and normalises it, in one fused operation.
  void forward(const Pass& pass, const op::DropoutAdd& add, Tensor stats, Tensor y) const;
  // dx = d_residual, if there is one, plus the gradient through the norm.
  void backward(const Pass& pass, ConstTensor x, ConstTensor stats, ConstTensor dy,
                ConstTensor d_residual, Tensor dx) const;

 private:
  op::Norm operation(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const;

  NormSpec spec_;
  Param gain_, bias_;
};

// RMSNorm on each of some heads. It saves nothing for the backward pass.
class HeadNorm {
 public:
  // With a constant gain.
  HeadNorm(double epsilon, double gain) : epsilon_(float(epsilon)), gain_offset_(float(gain)) {}
  // With a trained gain. Every tensor rank has whole heads of `size`.
  HeadNorm(const LayerContext& context, const std::string& name, const NormSpec& spec, int64_t size,
           ReductionGroup reduction = ReductionGroup::kDataAndTensor);
  // The tensor ranks divide each head, as they do the rows of `head`.
  HeadNorm(const LayerContext& context, const std::string& name, const NormSpec& spec,
           Section head);

  void forward(const Pass& pass, ConstHeadColumns x, HeadColumns y) const;
  // dx may be dy.
  void backward(const Pass& pass, ConstHeadColumns x, HeadColumns dy, HeadColumns dx,
                bool accumulate = false) const;

 private:
  op::HeadNorm operation(const Pass& pass, ConstHeadColumns x, HeadColumns y) const;

  float epsilon_, gain_offset_;
  Param gain_;
  int parts_ = 1;  // How many tensor ranks have a part of each head.
};

// What follows attention or an MLP before the residual sum, in some families: a norm or a factor.
class PostNorm {
 public:
  struct Saved {
    Tensor x, stats;
  };

  PostNorm(const LayerContext& context, const std::string& name, const LayerSpec& layer);
  explicit operator bool() const { return norm_ || scale_ != 1; }
  Saved reserve(const Pass& pass, int64_t width) const;

  // The layer before it writes to input(), and forward() then leaves the result in y.
  static Tensor input(const Saved& s, Tensor y) { return s.x ? s.x : y; }
  void forward(const Pass& pass, const Saved& s, Tensor y) const;
  // Returns dx, which is dy or lies in the scratch arena.
  ConstTensor backward(const Pass& pass, const Saved& s, ConstTensor dy) const;

 private:
  std::optional<Norm> norm_;
  float scale_;
};

}  // namespace megalith
