#include "model/lora.h"

namespace megalith {

std::vector<int64_t> sizes_of(const Sections& sections) {
  std::vector<int64_t> sizes;
  for (const Section& section : sections) sizes.push_back(section.rows);
  return sizes;
}

bool is_adapter(std::string_view param) {
  return param.ends_with(kLoraA) || param.ends_with(kLoraB);
}

bool is_vocabulary(std::string_view param) {
  return param == "tokens.weight" || param == "head.weight";
}

bool trained_with(const LoraSpec& lora, std::string_view param) {
  return is_adapter(param) || (lora.trains_vocabulary && is_vocabulary(param));
}

Adapters::Adapters(ParamTable& table, const std::string& name, const LinearOptions& options,
                   Cut cut)
    : lora_(options.lora) {
  const Share tensor = table.place().tensor;
  const bool by_outputs = cut == Cut::kRows;
  const auto add = [&](const Section& site, std::vector<int64_t> sections, int64_t column) {
    if (!lora_.sites.contains(site.name)) return;
    // PEFT's start: with B at zero, the model is unchanged.
    const Param a = table.add({.name = site.name + std::string(kLoraA),
                               .shape = {lora_.rank, options.in},
                               .cut = by_outputs ? Cut::kNone : cut,
                               .partial = by_outputs,
                               .bound = 1 / std::sqrt(float(options.in))});
    const Param b = table.add({.name = site.name + std::string(kLoraB),
                               .shape = {site.rows, lora_.rank},
                               .cut = by_outputs ? cut : Cut::kNone,
                               .sections = std::move(sections),
                               .partial = !by_outputs});
    adapters_.push_back({a, b, column});
  };
  add({name, options.out}, sizes_of(options.sections), 0);
  for (int64_t column = 0; const Section& section : options.sections) {
    add(section, {}, column);
    column += tensor.size(section.rows);
  }

  if (by_outputs || adapters_.empty()) return;
  first_input_ = tensor.first(options.in);
  if (lora_.dropout > 0 && tensor.count > 1 && tensor.size(options.in) % 8 != 0) {
    refuse(
        "--lora-dropout draws for 8 inputs at a time, and a tensor rank has {} of {}; lower "
        "--tensor-model-parallel-size, or use --lora-dropout 0",
        tensor.size(options.in), name);
  }
}

// Each adapter has its own mask, as in PEFT. Its random site lies above those of the blocks.
Dropout Adapters::dropout(const Pass& pass, const Adapter& adapter, Share tokens) const {
  Dropout own = pass.dropout(pass.batch.training ? lora_.dropout : 0, (1 << 30) + adapter.a.index);
  own.first_token += tokens.first(pass.batch.size());
  own.first_block = first_input_ / 8;
  return own;
}

Adapters::Lowered Adapters::lower(const Pass& pass, const Adapter& adapter, Share tokens,
                                  ConstTensor x) const {
  if (const Dropout mask = dropout(pass, adapter, tokens)) {
    const Tensor dropped = pass.scratch.take_like(x);
    pass.run(op::DropoutAdd{.branch = x, .dropout = mask, .out = dropped});
    x = dropped;
  }
  const Tensor low = pass.scratch.take(pass.type, {x.rows(), lora_.rank});
  pass.run(op::MatMul{.a = x, .b = pass.params.weight(adapter.a), .c = low, .transpose_b = true});
  pass.run(op::DropoutAdd{.branch = low, .out = low, .scale = float(lora_.scale())});
  return {x, low};
}

void Adapters::forward(const Pass& pass, Share tokens, ConstTensor x, Tensor y) const {
  for (const Adapter& adapter : adapters_) {
    const Arena::Scope scope(pass.scratch);
    pass.run(op::MatMul{.a = lower(pass, adapter, tokens, x).low,
                        .b = pass.params.weight(adapter.b),
                        .c = y,
                        .transpose_b = true,
                        .accumulate = true,
                        .c_column = adapter.column});
  }
}

Tensor Adapters::take_low(const Pass& pass) const {
  return pass.scratch.take(pass.type, {std::ssize(adapters_) * pass.batch.size(), lora_.rank});
}

void Adapters::add_input_gradient(const Pass& pass, Share tokens, ConstTensor dy, Tensor d_low,
                                  Tensor dx) const {
  for (Share nth{0, int(adapters_.size())}; nth.index < nth.count; ++nth.index) {
    const Arena::Scope scope(pass.scratch);
    const Adapter& adapter = adapters_[nth.index];
    const ConstTensor a = pass.params.weight(adapter.a), b = pass.params.weight(adapter.b);
    const Tensor own = d_low.part(nth).part(tokens);
    pass.run(op::MatMul{.a = dy, .b = b, .c = own, .a_column = adapter.column});
    pass.run(op::DropoutAdd{.branch = own, .out = own, .scale = float(lora_.scale())});

    const Dropout mask = dropout(pass, adapter, tokens);
    const Tensor d_dropped = mask ? pass.scratch.take_like(dx) : dx;
    pass.run(op::MatMul{.a = own, .b = a, .c = d_dropped, .accumulate = !mask});
    if (mask) pass.run(op::DropoutAdd{d_dropped, mask, dx, dx});
  }
}

// A·x was not kept: it costs a small share of the frozen product to find it again.
void Adapters::add_gradients(const Pass& pass, ConstTensor x, ConstTensor dy,
                             ConstTensor d_low) const {
  for (Share nth{0, int(adapters_.size())}; nth.index < nth.count; ++nth.index) {
    const Arena::Scope scope(pass.scratch);
    const Adapter& adapter = adapters_[nth.index];
    const Lowered again = lower(pass, adapter, {}, x);
    pass.run(op::MatMul{.a = dy,
                        .b = again.low,
                        .c = pass.params.gradient(adapter.b),
                        .transpose_a = true,
                        .accumulate = true,
                        .a_column = adapter.column});
    pass.run(op::MatMul{.a = d_low.part(nth),
                        .b = again.x,
                        .c = pass.params.gradient(adapter.a),
                        .transpose_a = true,
                        .accumulate = true});
  }
}

}  // namespace megalith
