// One layer's merging of keys and values, while a model is trained for Dynamic Memory Compression.
#pragma once

#include "model/unit.h"

namespace megalith {

class DmcMerge {
 public:
  struct Saved {
    Tensor merged, gates, shares, key_bias, tallies;  // As in op::SoftMerge.
  };

  DmcMerge(Heads heads, int64_t layer, int64_t noise_site)
      : heads_(heads), layer_(layer), noise_site_(noise_site) {}

  Saved reserve(const Pass& pass) const;  // It is empty unless the batch merges.
  // It also counts each sequence's merges, which the backward passes of all layers need.
  void forward(const Pass& pass, ConstTensor qkv, const Saved& s) const;
  void backward(const Pass& pass, ConstTensor qkv, const Saved& s, ConstTensor d_merged,
                ConstTensor d_key_bias, Tensor d_qkv) const;

  // Takes the logits' channels out of the queries and keys, as far as the stage has got. The
  // rotation fills them again, so this follows it too. It is its own backward pass.
  void fade(const Pass& pass, Tensor qkv) const;
  void observe(const Pass& pass, ConstTensor qkv) const {
    if (pass.batch.dmc.observe) pass.batch.dmc.observe(layer_, qkv);
  }

 private:
  op::SoftMerge merge(const Pass& pass, ConstTensor qkv, const Saved& s) const;

  Heads heads_;  // Those on this tensor rank.
  int64_t layer_, noise_site_;
};

}  // namespace megalith
