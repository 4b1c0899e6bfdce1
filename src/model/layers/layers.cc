#include "model/layers/layers.h"

namespace megalith {

Norm::Norm(ParamTable& table, const std::string& name, const NormSpec& spec, int64_t size)
    : spec_(spec) {
  const auto add = [&](const std::string& ending, float constant) {
    return table.add({.name = name + ending,
                      .shape = size,
                      .reduction = summed_over_tensor_ranks(table.layout().sequence_parallel),
                      .constant = constant});
  };
  gain_ = add(".weight", 1);
  if (spec.kind == NormKind::kLayer) bias_ = add(".bias", 0);
}

Tensor Norm::reserve_stats(const Pass& pass) const {
  return pass.slot.take(DType::kF32, pass.residual_shape(2));
}

op::Norm Norm::operation(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const {
  return {.kind = spec_.kind,
          .epsilon = float(spec_.epsilon),
          .x = x,
          .gain = pass.params.weight(gain_),
          .bias = pass.params.weight(bias_),
          .y = y,
          .stats = stats};
}

void Norm::forward(const Pass& pass, ConstTensor x, Tensor stats, Tensor y) const {
  pass.run(operation(pass, x, stats, y));
}

void Norm::forward(const Pass& pass, const op::DropoutAdd& add, Tensor stats, Tensor y) const {
  op::Norm fused = operation(pass, add.residual, stats, y);
  fused.branch = add.branch;
  fused.dropout = add.dropout;
  fused.sum = add.out;
  pass.run(fused);
}

void Norm::backward(const Pass& pass, ConstTensor x, ConstTensor stats, ConstTensor dy,
                    ConstTensor d_residual, Tensor dx) const {
  pass.run(op::NormBackward{.kind = spec_.kind,
                            .x = x,
                            .gain = pass.params.weight(gain_),
                            .stats = stats,
                            .dy = dy,
                            .d_residual = d_residual,
                            .dx = dx,
                            .d_gain = pass.params.gradient(gain_),
                            .d_bias = pass.params.gradient(bias_)});
}

Mlp::Mlp(ParamTable& table, const std::string& name, const ModelSpec& model, Init init,
         int64_t layer)
    : spec_(model.blocks[layer].mlp),
      intermediate_size_(spec_.hidden_size / table.layout().tensor),
      up_(table, name + ".up",
          {model.hidden_size, spec_.up_size(), spec_.bias, init.input, model.lora,
           spec_.gated()
               ? Sections{{name + ".gate", spec_.hidden_size}, {name + ".value", spec_.hidden_size}}
               : Sections()}),
      down_(table, name + ".down",
            {spec_.hidden_size, model.hidden_size, spec_.bias, init.output, model.lora}) {}

Mlp::Saved Mlp::reserve(const Pass& pass) const {
  return {pass.keep((spec_.gated() ? 2 : 1) * intermediate_size_), up_.reserve(pass),
          down_.reserve(pass)};
}

void Mlp::forward(const Pass& pass, ConstTensor x, const Saved& s, const Residual& residual,
                  Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor hidden = pass.temporary(intermediate_size_);
  const op::Activation activation{spec_.activation, s.projected, hidden};
  const std::optional<op::Quantize> cast = down_.fuse_cast(pass, s.down, activation);
  up_.forward(pass, x, s.up, s.projected, cast ? Op(*cast) : activation);
  down_.forward(pass, cast ? cast->out : hidden, s.down, y, residual);
}

void Mlp::backward(const Pass& pass, ConstTensor x, const Saved& s, ConstTensor dy,
                   Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor d_up = pass.scratch.take_like(s.projected);
  const int64_t mark = pass.scratch.used();
  const Tensor hidden = down_.needs_input(pass) ? pass.temporary(intermediate_size_) : Tensor();
  const Tensor d_hidden = spec_.gated() ? pass.temporary(intermediate_size_) : d_up;
  const op::ActivationBackward activation{spec_.activation, s.projected, d_hidden, d_up, hidden};
  const std::optional<op::Quantize> cast = up_.fuse_cast(pass, activation);
  down_.backward(pass, hidden, s.down, dy, d_hidden, cast ? Op(*cast) : activation);
  if (!cast) pass.scratch.rewind(mark);  // A cast's output lies past the mark.
  up_.backward(pass, x, s.up, cast ? cast->out : d_up, dx);
}

SelfAttention::SelfAttention(ParamTable& table, const std::string& name, const ModelSpec& model,
                             Init init, int64_t layer)
    : spec_(model.blocks[layer].attention),
      epsilon_(float(model.blocks[layer].norm.epsilon)),
      layer_{int(layer), int(model.layers())},
      heads_{spec_.heads.query / table.layout().tensor, spec_.heads.kv / table.layout().tensor,
             spec_.heads.size},
      qkv_(table, name + ".qkv",
           {model.hidden_size,
            spec_.heads.qkv_width(),
            spec_.qkv_bias,
            init.input,
            model.lora,
            {{name + ".query", spec_.heads.query_width()},
             {name + ".key", spec_.heads.kv_width()},
             {name + ".value", spec_.heads.kv_width()}}}),
      out_(
          table, name + ".out",
          {spec_.heads.query_width(), model.hidden_size, spec_.out_bias, init.output, model.lora}) {
  if (!spec_.qk_norm) return;
  const auto add_gain = [&](const std::string& ending) {
    return table.add({.name = name + ending,
                      .shape = heads_.size,
                      .reduction = ReductionGroup::kDataAndTensor,
                      .constant = 1});
  };
  query_gain_ = add_gain(".query_norm.weight");
  key_gain_ = add_gain(".key_norm.weight");
}

SelfAttention::Saved SelfAttention::reserve(const Pass& pass) const {
  const int64_t length = pass.batch.sequence_length, sequences = pass.batch.size() / length;
  const Tensor qkv = pass.keep(heads_.qkv_width());
  return {spec_.qk_norm ? pass.slot.take_like(qkv) : qkv,
          qkv,
          pass.keep(heads_.query_width()),
          pass.slot.take(DType::kF32, {sequences * heads_.query, length}),
          qkv_.reserve(pass),
          out_.reserve(pass)};
}

op::Attention SelfAttention::attention(const Pass& pass, Dropout dropout, const Saved& s) const {
  const AttentionMask visible{pass.batch.sequence_length, pass.batch.first_key, spec_.window,
                              pass.batch.host_first_key};
  dropout.first_head = pass.tensor.rank() * heads_.query;
  return {heads_, visible, dropout, s.qkv, s.mixed, s.log_sums};
}

void SelfAttention::forward(const Pass& pass, ConstTensor x, Dropout dropout, const Saved& s,
                            Tensor y) const {
  qkv_.forward(pass, x, s.qkv_linear, s.projected);
  if (spec_.qk_norm) {
    pass.run(op::HeadNorm{heads_, epsilon_, s.projected, pass.params.weight(query_gain_),
                          pass.params.weight(key_gain_), s.qkv});
  }
  const CacheView* cache = pass.batch.cache;
  Tensor cache_positions;
  if (cache && cache->dmc) {
    cache_positions = pass.scratch.take(DType::kI32, {pass.batch.size(), heads_.kv});
    pass.run(op::MergeRuns{heads_, *cache->dmc, cache->token_slots, s.qkv, cache_positions,
                           cache->counts.part(layer_), cache->rings.part(layer_)});
  }
  if (spec_.rotary) {
    pass.run(op::Rotary{heads_, s.qkv, pass.batch.positions, pass.rotary_table});
  }
  if (cache) {
    PagedCache pages = cache->pages;
    pages.first_head = layer_.index * heads_.kv;
    pass.run(op::CachedAttention{heads_, spec_.window, cache->token_slots, cache_positions, s.qkv,
                                 pages, s.mixed});
  } else {
    pass.run(attention(pass, dropout, s));
  }
  out_.forward(pass, s.mixed, s.out_linear, y);
}

void SelfAttention::backward(const Pass& pass, ConstTensor x, Dropout dropout, const Saved& s,
                             ConstTensor dy, Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Tensor d_mixed = pass.scratch.take_like(s.mixed), d_qkv = pass.scratch.take_like(s.qkv);
  out_.backward(pass, s.mixed, s.out_linear, dy, d_mixed);
  pass.run(op::AttentionBackward{attention(pass, dropout, s), d_mixed, d_qkv});
  if (spec_.rotary) {
    pass.run(op::Rotary{heads_, d_qkv, pass.batch.positions, pass.rotary_table,
                        /*inverse=*/true});
  }
  if (spec_.qk_norm) {
    pass.run(op::HeadNormBackward{heads_, epsilon_, s.projected, pass.params.weight(query_gain_),
                                  pass.params.weight(key_gain_), d_qkv,
                                  pass.gradient_or_sink(query_gain_),
                                  pass.gradient_or_sink(key_gain_)});
  }
  qkv_.backward(pass, x, s.qkv_linear, d_qkv, dx);
}

}  // namespace megalith
