#include "model/mixers/delta_net.h"

#include "model/mixers/head_exchange.h"

namespace megalith {
namespace {

// x / sqrt(Σx² + 1e-6), times `length`, is an RMSNorm with a constant gain.
HeadNorm to_length(double length, int64_t size) {
  return {1e-6 / double(size), length / std::sqrt(size)};
}

Documents documents_of(const Batch& batch) { return {batch.sequence_length, batch.first_key}; }

}  // namespace

DeltaNet::DeltaNet(const LayerContext& context, int64_t layer)
    : layer_(layer),
      own_(context.model.blocks[layer].delta_net.value()),
      in_(context, delta_net_linears(context.model.hidden_size, own_).in),
      out_(context, delta_net_linears(context.model.hidden_size, own_).out),
      query_norm_(to_length(1 / std::sqrt(own_.key_size), own_.key_size)),
      key_norm_(to_length(1, own_.key_size)),
      out_norm_(context, "delta_net.norm",
                {NormKind::kRms, context.model.blocks[layer].norm.epsilon}, own_.value_size) {
  const auto add = [&](const std::string& name, ParamSpec spec) {
    spec.name = context.prefix + "delta_net." + name;
    spec.shard_dim = ShardDim::kRows;
    return context.table.add(spec);
  };
  convolution_ = add("convolution.weight",
                     {.shape = {own_.qkv_width(), own_.taps},
                      .sections = {{own_.key_width()}, {own_.key_width()}, {own_.value_width()}},
                      .init_std = context.input_std});
  // As in transformers, the rates of decay start between 0.01 and 16.
  log_rate_ =
      add("log_rate",
          {.shape = own_.value_heads, .constant = 8.005F, .bound = 7.995F, .is_logarithm = true});
  step_bias_ = add("step_bias", {.shape = own_.value_heads, .constant = 1});
  for (const Section& section : sections_of(delta_net_linears(context.model.hidden_size, own_).in))
    sections_.push_back({section.rows_on_one_of(context.tensor_ranks())});
  own_.key_heads /= int64_t{context.tensor_ranks()} * context.context_ranks();
  own_.value_heads /= int64_t{context.tensor_ranks()} * context.context_ranks();
}

DeltaNet::Saved DeltaNet::reserve(const Pass& pass) const {
  const auto keep = [&](int64_t width) {
    return pass.slot.take(pass.type, {pass.all_tokens(), width});
  };
  return {keep(own_.qkv_width() + own_.value_width() + 2 * own_.value_heads),
          keep(own_.value_width()), in_.reserve(pass), out_.reserve(pass)};
}

void DeltaNet::for_each_own_filter(const Pass& pass,
                                   const std::function<void(Span, Span)>& visit) const {
  for (Span all, copied; const Section& section : std::span(sections_).first(3)) {
    all = {all.end, all.end + section.rows};
    copied = {copied.end, copied.end + pass.context().size(section.rows)};
    visit(all.part(pass.context()), copied);
  }
}

ConstTensor DeltaNet::own_filters(const Pass& pass) const {
  const ConstTensor all = pass.params.weight(convolution_);
  if (pass.context().count == 1) return all;
  const Tensor own = pass.scratch.take(pass.type, {own_.qkv_width(), own_.taps});
  for_each_own_filter(pass, [&](Span from, Span to) {
    pass.run(op::Copy{all.slice(from.first, from.size()), own.slice(to.first, to.size())});
  });
  return own;
}

// `values` has this rank's value heads for all tokens.
ConstTensor DeltaNet::for_own_tokens(const Pass& pass, ConstTensor values) const {
  if (pass.context().count == 1) return values;
  const Tensor own = pass.temporary(sections_[2].rows);
  exchange_to_tokens(pass, std::span(sections_).subspan(2, 1), values, own);
  return own;
}

DeltaNet::Prepared DeltaNet::prepare(const Pass& pass, const Saved& s) const {
  const Tensor qkv = take_for_all_tokens(pass, own_.qkv_width()),
               unit = take_for_all_tokens(pass, 2 * own_.key_width());
  op::Convolution convolution{
      .x = {s.projected, 0, 1, own_.qkv_width()}, .weight = own_filters(pass), .y = qkv};
  if (const CacheView* cache = pass.batch.cache) {
    convolution.token_slots = cache->token_slots;
    convolution.history = cache->layers[layer_].history;
  } else {
    convolution.documents = documents_of(pass.batch);
  }
  const op::DeltaGates gates{
      {s.projected, own_.qkv_width() + own_.value_width(), 2, own_.value_heads},
      pass.params.weight(log_rate_).part(pass.context()),
      pass.params.weight(step_bias_).part(pass.context()),
      pass.scratch.take(DType::kF32, {pass.all_tokens(), 2 * own_.value_heads})};
  pass.run(convolution);
  query_norm_.forward(pass, queries_in(qkv), queries_in(unit));
  key_norm_.forward(pass, keys_in(qkv), keys_in(unit));
  pass.run(gates);
  return {convolution, gates, {queries_in(unit), keys_in(unit), values_in(qkv), gates.gates}};
}

op::DeltaRule DeltaNet::rule(const Pass& pass, const op::DeltaInputs& inputs, Tensor out,
                             bool backward) const {
  op::DeltaRule rule{inputs, documents_of(pass.batch), value_heads(out)};
  rule.workspace = pass.scratch.take(DType::kF32, rule.workspace_shape(backward));
  return rule;
}

void DeltaNet::forward(const Pass& pass, ConstTensor x, Tensor y) const {
  const Arena::Scope scope(pass.scratch);
  const Saved s = reserve(pass);
  if (const int ranks = pass.context().count; ranks == 1) {
    in_.forward(pass, x, s.in, s.projected);
  } else {
    const Arena::Scope of_projection(pass.scratch);
    const Tensor projected = pass.temporary(ranks * s.projected.columns());
    in_.forward(pass, x, s.in, projected);
    exchange_to_heads(pass, sections_, projected, s.projected);
  }
  const op::DeltaInputs inputs = prepare(pass, s).inputs;
  if (const CacheView* cache = pass.batch.cache) {
    pass.run(op::DeltaSteps{inputs, cache->token_slots, cache->layers[layer_].states,
                            value_heads(s.mixed)});
  } else {
    pass.run(rule(pass, inputs, s.mixed, /*backward=*/false));
  }
  const HeadColumns gated = value_heads(pass.scratch.take_like(s.mixed));
  out_norm_.forward(pass, value_heads(s.mixed), gated);
  pass.run(op::Gate{GateKind::kSilu, z_in(s.projected), gated, gated});
  out_.forward(pass, for_own_tokens(pass, gated.matrix), s.out, y);
}

void DeltaNet::convolution_backward(const Pass& pass, const op::Convolution& d_convolution,
                                    Tensor d_projected) const {
  const Tensor all = pass.params.gradient(convolution_);
  const HeadColumns dx = d_convolution.x.of(d_projected);
  if (!all || pass.context().count == 1)
    return pass.run(op::ConvolutionBackward{d_convolution, dx, all});
  const Tensor own = pass.scratch.take(DType::kF32, d_convolution.weight.shape());
  pass.run(op::Fill{own});
  pass.run(op::ConvolutionBackward{d_convolution, dx, own});
  for_each_own_filter(pass, [&](Span to, Span from) {
    pass.run(op::Scale{.x = own.slice(from.first, from.size()),
                       .out = all.slice(to.first, to.size()),
                       .accumulate = true});
  });
}

void DeltaNet::gates_backward(const Pass& pass, const op::DeltaGates& d_gates,
                              Tensor d_projected) const {
  const Tensor d_log_rate = pass.scratch.take(DType::kF32, {pass.all_tokens(), own_.value_heads});
  const Tensor d_bias = pass.scratch.take_like(d_log_rate);
  pass.run(op::DeltaGatesBackward{d_gates, d_gates.logits.of(d_projected), d_log_rate, d_bias});
  if (!pass.params.gradient(log_rate_)) return;
  pass.run(op::ColumnSum{d_log_rate, pass.params.gradient(log_rate_).part(pass.context())});
  pass.run(op::ColumnSum{d_bias, pass.params.gradient(step_bias_).part(pass.context())});
}

void DeltaNet::backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const {
  const Arena::Scope scope(pass.scratch);
  const Saved s = reserve(pass);
  const Tensor d_projected = pass.scratch.take_like(s.projected);
  const int64_t mark = pass.scratch.used();
  const bool exchanges = pass.context().count > 1;
  const HeadColumns mixed = value_heads(s.mixed),
                    d_mixed = mixed.of(pass.scratch.take_like(s.mixed));
  {
    const Arena::Scope of_output(pass.scratch);
    const HeadColumns normed = mixed.of(pass.scratch.take_like(s.mixed)),
                      gated = mixed.of(pass.scratch.take_like(s.mixed));
    out_norm_.forward(pass, mixed, normed);
    ConstTensor input;
    if (out_.needs_input(pass)) {
      pass.run(op::Gate{GateKind::kSilu, z_in(s.projected), normed, gated});
      input = for_own_tokens(pass, gated.matrix);
    }
    const Tensor d_input = exchanges ? pass.temporary(sections_[2].rows) : d_mixed.matrix;
    out_.backward(pass, input, s.out, dy, d_input);
    if (exchanges)
      exchange_to_heads(pass, std::span(sections_).subspan(2, 1), d_input, d_mixed.matrix);
    pass.run(op::GateBackward{GateKind::kSilu, z_in(s.projected), normed, d_mixed,
                              z_in(d_projected), d_mixed});
    out_norm_.backward(pass, mixed, d_mixed, d_mixed);
  }

  // These two operations are run backward with gradients in place of their outputs.
  auto [convolution, gates, inputs] = prepare(pass, s);
  const Tensor qkv = convolution.y, d_qkv = pass.scratch.take_like(qkv);
  convolution.y = d_qkv;
  gates.gates = pass.scratch.take_like(gates.gates);
  pass.run(op::DeltaRuleBackward{rule(pass, inputs, d_mixed.matrix, /*backward=*/true),
                                 queries_in(d_qkv), keys_in(d_qkv), values_in(d_qkv), gates.gates});
  query_norm_.backward(pass, queries_in(qkv), queries_in(d_qkv), queries_in(d_qkv));
  key_norm_.backward(pass, keys_in(qkv), keys_in(d_qkv), keys_in(d_qkv));
  convolution_backward(pass, convolution, d_projected);
  gates_backward(pass, gates, d_projected);
  pass.scratch.rewind(mark);
  const Tensor d_own =
      exchanges ? pass.temporary(pass.context().count * d_projected.columns()) : d_projected;
  if (exchanges) exchange_to_tokens(pass, sections_, d_projected, d_own);
  in_.backward(pass, x, s.in, d_own, dx);
}

}  // namespace megalith
