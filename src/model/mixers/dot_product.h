// What lies between attention's projections: rotary positions, and then scaled dot-product
// attention over the batch or over the KV cache.
#pragma once

#include "model/layers/lora.h"
#include "model/mixers/dmc_merge.h"

namespace megalith {

class DotProductAttention {
 public:
  // The caller writes `qkv` and reads `out`, which have this rank's tokens.
  struct Saved {
    Tensor qkv, out;
    Tensor all_qkv, all_out, log_sums;  // For all tokens, and this context rank's heads.
    DmcMerge::Saved dmc;
  };

  DotProductAttention(const LayerContext& context, int64_t layer, int64_t dropout_site);
  const Heads& heads() const { return heads_; }  // Those on this tensor rank.
  const DmcMerge& dmc() const { return dmc_; }
  // With several context ranks, `qkv` is not needed again, and lies in the scratch arena.
  Saved reserve(const Pass& pass) const;

  void forward(const Pass& pass, const Saved& s) const;
  void backward(const Pass& pass, const Saved& s, ConstTensor d_out, Tensor d_qkv) const;

 private:
  void rotate(const Pass& pass, Tensor qkv, bool inverse) const;
  op::AttentionSinks attention(const Pass& pass, const Saved& s) const;
  void attend_to_cache(const Pass& pass, const Saved& s) const;
  void attend_backward(const Pass& pass, const Saved& s, ConstTensor d_out, Tensor d_qkv,
                       Tensor d_key_bias = {}) const;

  const AttentionSpec& spec_;
  Partition layer_;  // This layer's index, and the model's number of layers.
  int64_t dropout_site_;
  Heads heads_;
  std::array<Section, 3> sections_;  // Of qkv's columns.
  DmcMerge dmc_;
  Param sinks_;
};

}  // namespace megalith
