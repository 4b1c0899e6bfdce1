#include "model/layers/lora.h"

namespace megalith {
namespace {

// The adapters' dropout sites are numbered above those of the blocks. They are two apart, because
// each adapter has two parameters.
constexpr int64_t kFirstAdapterSite = 1 << 30;

// Parameters start on aligned addresses, so a small one may leave a gap before the next.
bool ends_at(ConstTensor first, ConstTensor next) {
  return first.address() + first.bytes() == next.address() && first.type() == next.type();
}

template <bool kWritable>
TensorView<kWritable> lengthened(TensorView<kWritable> matrix, int64_t rows) {
  if (!matrix) return {};
  return {
      matrix.address(), matrix.type(), {matrix.rows() + rows, matrix.columns()}, matrix.memory()};
}

// Hands low-rank activations from the matrices that see `from` to those that see the other tokens.
void exchange_low_rank(const Pass& pass, Partition from, Tensor low) {
  if (pass.local_tokens.count == 1) return;
  pass.tensor.run(
      from.count > 1 ? Collective(collective::AllGather{low}) : collective::ReduceScatter{low},
      pass.queue);
}

// Narrows `tokens` and their `rows` to those among `seen`, and clears the other rows. Returns false
// if there are none.
bool narrow_to(const Pass& pass, Partition seen, Partition& tokens, Tensor& rows) {
  if (seen.count == 1) return true;
  if (tokens.count > 1) return tokens.index == seen.index;
  pass.run(op::Fill{rows});
  tokens = seen;
  rows = rows.part(seen);
  return true;
}

}  // namespace

std::vector<Section> sections_of(const LinearShape& linear, std::string_view name) {
  std::vector<Section> sections;
  for (const NamedSection& each : linear.sections) {
    if (name.empty() || each.name == name) sections.push_back(each.section);
  }
  return sections;
}

bool is_adapter(std::string_view param) {
  return param.ends_with(kLoraA) || param.ends_with(kLoraB);
}

bool is_vocabulary(std::string_view param) {
  return param == "tokens.weight" || param == "head.weight";
}

bool trained_with(const LoraSpec& lora, std::string_view param) {
  return is_adapter(param) || param.ends_with(kTrainableRows) ||
         (lora.trains_vocabulary && is_vocabulary(param));
}

Adapters::Adapters(const LayerContext& context, const LinearShape& linear)
    : lora_(context.model.lora), by_outputs_(linear.shard_dim != ShardDim::kColumns) {
  ParamTable& table = context.table;
  const Partition tensor = table.place().tensor;
  struct Site {
    std::string name;
    std::vector<Section> sections;
    int64_t first;
  };
  const std::string name = context.prefix + linear.name;
  std::vector<Site> sites{{name, sections_of(linear), 0}};
  for (int64_t first = 0; const auto& [part, section] : linear.sections) {
    if (context.prefix + part != sites.back().name)
      sites.push_back({context.prefix + part, sections_of(linear, part), first});
    first += section.rows_on_one_of(tensor.count);
  }
  std::erase_if(sites, [&](const Site& site) { return !lora_.sites.contains(site.name); });

  const auto reduction = [&](bool is_partial) {
    return linear.shard_dim == ShardDim::kNone ? context.of_stream()
                                               : summed_over_tensor_ranks(is_partial);
  };
  // All A matrices are added first, so that they are contiguous in memory.
  for (const Site& site : sites) {
    adapters_.push_back(
        {.a = table.add({.name = site.name + std::string(kLoraA),
                         .shape = {lora_.rank, linear.in},
                         .shard_dim = by_outputs_ ? ShardDim::kNone : ShardDim::kColumns,
                         .reduction = reduction(by_outputs_),
                         .bound = 1 / std::sqrt(float(linear.in))}),
         .low_column = std::ssize(adapters_) * lora_.rank,
         .first = site.first});
  }
  // PEFT's initialisation: B is zero, so the model starts unchanged.
  for (size_t i = 0; i < sites.size(); ++i) {
    int64_t rows = 0;
    for (const Section& section : sites[i].sections) rows += section.rows;
    adapters_[i].b = table.add({.name = sites[i].name + std::string(kLoraB),
                                .shape = {rows, lora_.rank},
                                .shard_dim = by_outputs_ ? linear.shard_dim : ShardDim::kNone,
                                .sections = sites[i].sections,
                                .reduction = reduction(!by_outputs_)});
    adapters_[i].rows = table.stored_shape(adapters_[i].b).rows();
  }

  if (by_outputs_ || adapters_.empty()) return;
  first_input_ = tensor.first(linear.in);
  if (lora_.dropout > 0 && tensor.count > 1 && tensor.size(linear.in) % 8 != 0) {
    refuse(
        "--lora-dropout draws for 8 inputs at a time, and a tensor rank has {} of {}; lower "
        "--tensor-model-parallel-size, or use --lora-dropout 0",
        tensor.size(linear.in), name);
  }
}

Tensor Adapters::take_low_rank(const Pass& pass, Arena& arena) const {
  if (adapters_.empty()) return {};
  return arena.take(pass.type, {pass.batch.size(), std::ssize(adapters_) * lora_.rank});
}

// With dropout each adapter has its own mask, as in PEFT, and so its own matmul.
std::vector<Adapters::Stack> Adapters::stacks(const Pass& pass, Partition tokens) const {
  std::vector<Stack> stacks;
  for (int64_t site = kFirstAdapterSite; const Adapter& adapter : adapters_) {
    Dropout dropout =
        pass.dropout(pass.batch.training ? lora_.dropout : 0, site + adapters_.front().a.index);
    dropout.first_token += tokens.first(pass.batch.size());
    dropout.first_block = first_input_ / 8;
    site += 2;

    const ConstTensor a = pass.params.weight(adapter.a);
    if (!dropout && !stacks.empty() && ends_at(stacks.back().a, a)) {
      stacks.back().a = lengthened(stacks.back().a, lora_.rank);
      stacks.back().d_a = lengthened(stacks.back().d_a, lora_.rank);
    } else {
      stacks.push_back({a, pass.params.gradient(adapter.a), adapter.low_column, dropout});
    }
  }
  return stacks;
}

void Adapters::project_down(const Pass& pass, ConstTensor x, Tensor low) const {
  if (adapters_.empty()) return;
  for (const Stack& stack : stacks(pass, a_tokens(pass))) {
    const Arena::Scope scope(pass.scratch);
    pass.run(op::MatMul{.a = pass.dropped(stack.dropout, x),
                        .b = stack.a,
                        .c = {low.part(a_tokens(pass)), stack.low_column, stack.a.rows()},
                        .transpose_b = true});
  }
  exchange_low_rank(pass, a_tokens(pass), low);
}

bool Adapters::project_up(const Pass& pass, Partition tokens, ConstTensor low, Tensor y) const {
  if (adapters_.empty() || !narrow_to(pass, b_tokens(pass), tokens, y)) return false;
  int64_t covered = 0;
  for (const Adapter& adapter : adapters_) covered += adapter.rows;
  // Some output has no adapter, or has two.
  const bool sums = covered != y.columns();
  if (sums) pass.run(op::Fill{y});
  for (const Adapter& adapter : adapters_) {
    pass.run(op::MatMul{.a = {low.part(tokens), adapter.low_column, lora_.rank},
                        .b = pass.params.weight(adapter.b),
                        .c = {y, adapter.first, adapter.rows},
                        .transpose_b = true,
                        .accumulate = sums,
                        .scale = float(lora_.scale())});
  }
  return true;
}

Tensor Adapters::project_up_backward(const Pass& pass, ConstTensor dy) const {
  const Tensor d_low = take_low_rank(pass, pass.scratch);
  for (const Adapter& adapter : adapters_) {
    pass.run(op::MatMul{.a = {dy, adapter.first, adapter.rows},
                        .b = pass.params.weight(adapter.b),
                        .c = {d_low.part(b_tokens(pass)), adapter.low_column, lora_.rank},
                        .scale = float(lora_.scale())});
  }
  if (d_low) exchange_low_rank(pass, b_tokens(pass), d_low);
  return d_low;
}

bool Adapters::project_down_backward(const Pass& pass, Partition tokens, ConstTensor d_low,
                                     Tensor dx) const {
  if (adapters_.empty() || !narrow_to(pass, a_tokens(pass), tokens, dx)) return false;
  for (const Stack& stack : stacks(pass, tokens)) {
    const Arena::Scope scope(pass.scratch);
    const bool adds = stack.low_column > 0;
    const Tensor d_dropped = stack.dropout ? pass.scratch.take_like(dx) : dx;
    pass.run(op::MatMul{.a = {d_low.part(tokens), stack.low_column, stack.a.rows()},
                        .b = stack.a,
                        .c = d_dropped,
                        .accumulate = adds && !stack.dropout});
    if (stack.dropout) pass.run(op::DropoutAdd{d_dropped, stack.dropout, adds ? dx : Tensor(), dx});
  }
  return true;
}

void Adapters::add_gradients(const Pass& pass, ConstTensor x, ConstTensor low, ConstTensor dy,
                             ConstTensor d_low) const {
  for (const Adapter& adapter : adapters_) {
    pass.run(op::MatMul{.a = {dy, adapter.first, adapter.rows},
                        .b = {low.part(b_tokens(pass)), adapter.low_column, lora_.rank},
                        .c = pass.params.gradient(adapter.b),
                        .transpose_a = true,
                        .accumulate = true,
                        .scale = float(lora_.scale())});
  }
  for (const Stack& stack : stacks(pass, a_tokens(pass))) {
    const Arena::Scope scope(pass.scratch);
    pass.run(op::MatMul{.a = {d_low.part(a_tokens(pass)), stack.low_column, stack.a.rows()},
                        .b = pass.dropped(stack.dropout, x),
                        .c = stack.d_a,
                        .transpose_a = true,
                        .accumulate = true});
  }
}

}  // namespace megalith
