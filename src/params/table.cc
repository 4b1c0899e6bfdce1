#include "params/table.h"

#include <set>

#include "tensor/arena.h"

namespace megalith {

Shape ParamSpec::stored_shape(int tensor_ranks, int expert_ranks) const {
  const int64_t own_experts = experts > 0 ? experts / expert_ranks : 1;
  int64_t rows = shape.rows() / std::max<int64_t>(experts, 1);
  if (shard_dim == ShardDim::kColumns) return {own_experts * rows, shape.columns() / tensor_ranks};
  if (shard_dim == ShardDim::kRows) {
    rows = sections.empty() ? ceil_div(rows, tensor_ranks) : 0;
    for (const Section& section : sections) rows += section.rows_on_one_of(tensor_ranks);
  }
  return shape.with_rows(round_up(own_experts * rows, row_multiple));
}

std::vector<Tile> ParamSpec::tiles(Partition tensor, Partition expert) const {
  const Span rows = Span{0, shape.rows()}.part(experts > 0 ? expert : Partition());
  const Span columns{0, shape.columns()};
  if (shard_dim == ShardDim::kNone || (experts > 0 && tensor.count == 1)) return {{rows, columns}};
  if (shard_dim == ShardDim::kColumns) return {{rows, columns.part(tensor)}};
  const std::vector parts = sections.empty()
                                ? std::vector{Section{shape.rows() / std::max<int64_t>(experts, 1)}}
                                : sections;
  std::vector<Tile> tiles;
  for (int64_t row = rows.first, stored_row = 0; row < rows.end;) {
    for (const Section& section : parts) {
      tiles.push_back(
          {Span{row, row + section.rows}.part(section.shard_of(tensor)), columns, stored_row});
      row += section.rows;
      stored_row += tiles.back().rows.size();
    }
  }
  return tiles;
}

Param ParamTable::add(ParamSpec spec) {
  if (const auto found = mapped_.find(spec.name); found != mapped_.end()) {
    spec.mapped = found->second;
    spec.row_multiple = 1;
    MEGALITH_CHECK(spec.mapped.shape() == spec.stored_shape(layout_.tensor));
  }
  spec.unit = int(units_.size()) - 1;
  specs_.push_back(std::move(spec));
  return units_.back().own.emplace_back(Param{int(specs_.size()) - 1});
}

Param ParamTable::tie(Param tied) {
  const auto owns = [&](const Unit& unit) { return std::ranges::count(unit.own, tied) > 0; };
  units_.back().tied_to = int(std::ranges::find_if(units_, owns) - units_.begin());
  return tied;
}

void ParamTable::assign(const std::function<void(ParamSpec&)>& policy) {
  for (ParamSpec& spec : specs_) {
    policy(spec);
    if (spec.mapped) spec.type = spec.mapped.type();
  }
}

void ParamTable::pack() {
  positions_.resize(specs_.size());
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    const auto policy_of = [&](const ParamSpec& spec) {
      return std::tuple(spec.optimizer, spec.type, spec.experts > 0 && layout_.expert > 1);
    };
    std::set<std::tuple<Optimizer, DType, bool>> policies;  // The frozen come last.
    for (const Param param : units_[unit].own) policies.insert(policy_of((*this)[param]));
    for (const auto& policy : policies) {
      const auto [optimizer, type, of_experts] = policy;
      const int64_t aligned = size_of(type) == 1 ? kAlignment : kAlignment / 2;  // In elements.
      BucketLayout bucket{unit, optimizer, type, of_experts};
      for (const bool decays : {true, false}) {
        for (const Param param : units_[unit].own) {
          const ParamSpec& spec = (*this)[param];
          if (spec.mapped || policy_of(spec) != policy || spec.decays() != decays) continue;
          const int64_t first = bucket.size;
          bucket.size += round_up(shape_in_memory(param).size(), aligned);
          bucket.params.push_back(param);
          positions_[param.index] = {int(buckets_.size()), {first, bucket.size}};
        }
        if (decays) bucket.decayed = bucket.size;
      }
      bucket.size = round_up(bucket.size, aligned * replica_of(bucket).count);
      if (bucket.size > 0) buckets_.push_back(std::move(bucket));
    }
  }
  for (const Param param : all()) {
    if (!(*this)[param].fp8_scaling) continue;
    positions_[param.index].fp8_index = int(fp8_params_.size());
    fp8_params_.push_back(param);
  }
}

Shape ParamTable::shape_in_memory(Param param) const {
  const Shape shape = stored_shape(param);
  return (*this)[param].type == DType::k4Bit ? Shape(shape.rows(), four_bit_row(param).bytes())
                                             : shape;
}

Param ParamTable::find(std::string_view name) const {
  const auto found = std::ranges::find(specs_, name, &ParamSpec::name);
  return found == specs_.end() ? Param() : Param{int(found - specs_.begin())};
}

std::vector<Param> ParamTable::all() const {
  std::vector<Param> params(specs_.size());
  for (int i = 0; i < std::ssize(params); ++i) params[i] = {i};
  return params;
}

int64_t ParamTable::count() const {
  int64_t count = 0;
  for (const ParamSpec& spec : specs_) count += spec.is_buffer ? 0 : spec.shape.size();
  return count;
}

int64_t ParamTable::trained_count() const {
  int64_t count = 0;
  for (const ParamSpec& spec : specs_) count += spec.frozen() ? 0 : spec.shape.size();
  return count;
}

std::vector<StateTensor> ParamTable::optimizer_state() const {
  std::vector<StateTensor> all;
  for (const BucketLayout& bucket : buckets_) {
    for (const StateTensor& state : state_of(bucket.optimizer)) {
      if (std::ranges::count(all, state.role, &StateTensor::role) == 0) all.push_back(state);
    }
  }
  return all;
}

std::vector<Span> ParamTable::spans(const BucketLayout& bucket,
                                    const std::function<bool(const ParamSpec&)>& chosen) const {
  std::vector<Span> spans;
  for (const Param param : bucket.params) {
    if (!chosen((*this)[param])) continue;
    const Span span = position(param).span;
    if (spans.empty() || spans.back().end != span.first) spans.push_back(span);
    spans.back().end = span.end;
  }
  return spans;
}

std::vector<ParamTable::Copy> ParamTable::copies_in(const BucketLayout& bucket) const {
  std::vector<Copy> copies;
  for (const Param param : bucket.params) {
    const ParamSpec& spec = (*this)[param];
    Span span{0, position(param).span.first};
    for (const Section& section : spec.sections) {
      span = {span.end, span.end + section.rows_on_one_of(layout_.tensor) * spec.shape.columns()};
      const Partition shard = section.shard_of(place_.tensor);
      const int holders = layout_.tensor / shard.count;
      if (holders > 1) copies.push_back({span, shard, place_.tensor.index % holders == 0});
    }
  }
  return copies;
}

bool ParamTable::keeps(int unit) const {
  const int head = int(units_.size()) - 1;  // Only the head can be tied.
  return runs(unit) || (runs(head) && units_[head].tied_to == unit);
}

}  // namespace megalith
