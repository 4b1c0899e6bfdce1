#include "model/mixers/dmc_merge.h"

namespace megalith {

DmcMerge::Saved DmcMerge::reserve(const Pass& pass) const {
  if (!pass.batch.dmc.merges()) return {};
  const int64_t tokens = pass.batch.size();
  const auto floats = [&](int64_t rows, int64_t columns) {
    return pass.slot.take(DType::kF32, {rows, columns});
  };
  return {pass.keep(heads_.qkv_width()), floats(tokens * heads_.kv, op::SoftMerge::kGates),
          floats(tokens * heads_.kv, pass.batch.dmc.settings.window), floats(tokens, heads_.kv),
          floats(tokens, op::SoftMerge::kTallies)};
}

op::SoftMerge DmcMerge::merge(const Pass& pass, ConstTensor qkv, const Saved& s) const {
  const Batch& batch = pass.batch;
  Dropout noise = pass.dropout(0, noise_site_);
  noise.first_head = pass.tensor.rank() * heads_.kv;
  return {heads_,
          batch.dmc.settings,
          batch.dmc.temperature,
          noise,
          batch.sequence_length,
          batch.first_key,
          batch.dmc.counted,
          qkv,
          s.merged,
          s.gates,
          s.shares,
          s.key_bias,
          s.tallies};
}

// Recomputation draws the same noise, and so writes the same counts again.
void DmcMerge::forward(const Pass& pass, ConstTensor qkv, const Saved& s) const {
  pass.run(merge(pass, qkv, s));
  const Batch& batch = pass.batch;
  const int64_t width = s.tallies.columns(), length = batch.sequence_length;
  const int sequences = int(batch.size() / length);
  const Tensor of_layer =
      batch.dmc.counts.slice(layer_, 1).as(DType::kF32, batch.dmc.counts.columns());
  const Tensor counts = of_layer.slice(batch.first_token / length * width, sequences * width);
  pass.run(op::Fill{counts});
  for (Partition sequence{0, sequences}; sequence.index < sequences; ++sequence.index)
    pass.run(op::ColumnSum{s.tallies.part(sequence), counts.part(sequence)});
  pass.tensor.run(collective::AllReduce{counts}, pass.queue);
}

void DmcMerge::backward(const Pass& pass, ConstTensor qkv, const Saved& s, ConstTensor d_merged,
                        ConstTensor d_key_bias, Tensor d_qkv) const {
  const Batch& batch = pass.batch;
  pass.run(op::SoftMergeBackward{merge(pass, qkv, s), d_merged, d_key_bias, batch.dmc.counts,
                                 batch.first_token / batch.sequence_length, batch.dmc.target,
                                 batch.dmc.weight, batch.loss_scale,
                                 pass.scratch.take_like(s.shares), d_qkv});
}

void DmcMerge::fade(const Pass& pass, Tensor qkv) const {
  const DmcBatch& dmc = pass.batch.dmc;
  if (dmc.fade || dmc.merges()) pass.run(op::ScaleLastChannel{heads_, qkv, dmc.fade});
}

}  // namespace megalith
