#include "params/store.h"

namespace megalith {
namespace {

// FNV-1a. By name, so that adding a parameter to a model changes no other's initial value.
uint32_t site_of(std::string_view name) {
  uint32_t hash = 2166136261U;
  for (const unsigned char c : name) hash = (hash ^ c) * 16777619U;
  return hash;
}

}  // namespace

ParamStore::ParamStore(const ParamTable& table, DType type, Workspace& workspace)
    : table_(table), type_(type), queue_(workspace.queue()), places_(table.all().size()) {
  const auto zeros = [&](DType element, int64_t size) {
    const Tensor tensor = workspace.state.take(element, size);
    queue_.run(op::Fill{tensor});
    return tensor;
  };
  for (int unit = 0; unit < std::ssize(table.units()); ++unit) {
    const UnitLayout layout = table.layout(unit);
    const Tensor weights = zeros(type, layout.total);
    const auto state = [&] { return zeros(DType::kF32, layout.trainable); };
    const Tensor masters = type == DType::kF32 ? weights.slice(0, layout.trainable) : state();
    units_.push_back({layout, {weights, masters, state(), state(), state()}});
    for (size_t i = 0; i < layout.offsets.size(); ++i) {
      places_[table.units()[unit].own[i].index] = {unit, layout.offsets[i]};
    }
  }
}

Tensor ParamStore::Held::get(Param param, Role role) const {
  if (!param) return {};
  MEGALITH_CHECK(store_.places_[param.index].unit == unit_ ||
                 std::ranges::count(store_.table_.units()[unit_].borrowed, param));
  return store_.stored(param, role);
}

Tensor ParamStore::stored(Param param, Role role) const {
  const auto [unit, offset] = places_[param.index];
  const Shape shape = table_[param].stored_shape();
  const Tensor buffer = flat(unit, role);
  return buffer.slice(offset, shape.size()).as(buffer.type(), shape);
}

Tensor ParamStore::logical(Param param, Role role) const {
  return stored(param, role).slice(0, table_[param].shape.rows());
}

void ParamStore::initialise(uint32_t seed) const {
  constexpr uint32_t kBeforeAllSteps = 0xFFFFFFFF;  // Keeps these draws apart from dropout's.
  for (const Param param : table_.all()) {
    const ParamSpec& spec = table_[param];
    const Tensor master = logical(param, Role::kMaster);
    if (spec.deviation > 0) {
      queue_.run(
          op::FillNormal{master, spec.deviation, {seed, kBeforeAllSteps, site_of(spec.name)}});
    } else {
      queue_.run(op::Fill{master, spec.constant});
    }
  }
  round_masters_to_weights();
}

void ParamStore::round_masters_to_weights() const {
  for (int unit = 0; type_ != DType::kF32 && unit < units(); ++unit) {
    const Tensor masters = flat(unit, Role::kMaster);
    queue_.run(op::Cast{masters, flat(unit, Role::kWeight).slice(0, masters.size())});
  }
}

}  // namespace megalith
