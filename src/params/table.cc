#include "params/table.h"

#include "tensor/arena.h"

namespace megalith {

Shape ParamSpec::stored_shape() const {
  return shape.with_rows(round_up(shape.rows(), row_multiple));
}

Param ParamTable::add(ParamSpec spec) {
  specs_.push_back(std::move(spec));
  return units_.back().own.emplace_back(Param{int(specs_.size()) - 1});
}

Param ParamTable::borrow(Param tied) { return units_.back().borrowed.emplace_back(tied); }

void ParamTable::freeze_all() {
  for (ParamSpec& spec : specs_) spec.frozen = true;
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

UnitLayout ParamTable::layout(int unit) const {
  const std::vector<Param>& own = units_[unit].own;
  UnitLayout layout{.offsets = std::vector<int64_t>(own.size())};
  const auto place = [&](auto belongs) {
    for (size_t i = 0; i < own.size(); ++i) {
      const ParamSpec& spec = (*this)[own[i]];
      if (!belongs(spec)) continue;
      layout.offsets[i] = layout.total;
      layout.total += round_up(spec.stored_shape().size(), kAlignment / 2);  // Aligned in 16 bits.
    }
    return layout.total;
  };
  layout.decayed = place([](const ParamSpec& spec) { return !spec.frozen && spec.decays(); });
  layout.trainable = place([](const ParamSpec& spec) { return !spec.frozen && !spec.decays(); });
  place([](const ParamSpec& spec) { return spec.frozen; });
  return layout;
}

int64_t ParamTable::count() const {
  int64_t count = 0;
  for (const ParamSpec& spec : specs_) count += spec.shape.size();
  return count;
}

}  // namespace megalith
