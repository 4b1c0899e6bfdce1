#include "formats/torch/python_value.h"

#include <fmt/core.h>

#include <cmath>

namespace megalith {
namespace {

// An object with slots has the pair (attributes, slots) as its state.
const PyValue& mapping_of(const PyValue& value) {
  if (value.kind != PyValue::Kind::kObject || !value.state || !value.items.empty()) return value;
  return value.state->kind == PyValue::Kind::kList ? value.state->item(0) : *value.state;
}

std::string listed(const PyValue& list, int depth) {
  constexpr size_t kMost = 8;
  std::string text;
  for (size_t i = 0; i < list.items.size(); ++i) {
    if (i > 0) text += ", ";
    if (i == kMost || depth == 0) return text + "...";
    text += list.items[i]->str(depth - 1);
  }
  return text;
}

}  // namespace

const PyValue& PyValue::none() {
  static const PyValue value;
  return value;
}

bool PyValue::is_true() const {
  return kind == Kind::kObject || integer != 0 || real != 0 || !text.empty() || !items.empty();
}

std::vector<std::pair<const PyValue*, const PyValue*>> PyValue::entries() const {
  const PyValue& mapping = mapping_of(*this);
  std::vector<std::pair<const PyValue*, const PyValue*>> pairs;
  for (size_t i = 0; mapping.kind != Kind::kList && i + 1 < mapping.items.size(); i += 2) {
    pairs.emplace_back(mapping.items[i], mapping.items[i + 1]);
  }
  return pairs;
}

const PyValue& PyValue::operator[](std::string_view key) const {
  const PyValue& mapping = mapping_of(*this);
  if (mapping.items.empty()) return none();
  if (!mapping.by_key) {
    mapping.by_key = std::make_unique<std::map<std::string_view, const PyValue*>>();
    for (const auto& [label, value] : entries()) {
      if (label->kind == Kind::kText) (*mapping.by_key)[label->name()] = value;
    }
  }
  const auto found = mapping.by_key->find(key);
  return found == mapping.by_key->end() ? none() : *found->second;
}

const PyValue& PyValue::item(size_t index) const {
  return kind == Kind::kList && index < items.size() ? *items[index] : none();
}

const PyValue& PyValue::argument(size_t index) const {
  return arguments ? arguments->item(index) : none();
}

std::optional<int64_t> PyValue::count() const {
  if (kind != Kind::kInteger || integer < 0 || integer > 1LL << 53) return std::nullopt;
  return integer;
}

std::optional<double> PyValue::number() const {
  if (kind == Kind::kInteger) return double(integer);
  if (kind == Kind::kReal && std::isfinite(real)) return real;
  return std::nullopt;
}

std::optional<std::vector<int64_t>> PyValue::counts(size_t most) const {
  const PyValue& list = is_made_by("torch.Size") ? argument(0) : *this;
  if (list.kind != Kind::kList || list.items.size() > most) return std::nullopt;
  std::vector<int64_t> values;
  for (const PyValue* element : list.items) {
    const auto value = element->count();
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return values;
}

std::string PyValue::str(int depth) const {
  switch (kind) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return integer ? "True" : "False";
    case Kind::kInteger:
      return std::to_string(integer);
    case Kind::kReal:
      return fmt::format("{}", real);
    case Kind::kText:
    case Kind::kGlobal:
      return std::string(name());
    case Kind::kList:
      return "[" + listed(*this, depth) + "]";
    case Kind::kObject:
      return fmt::format("{}({})", maker->name(), listed(*arguments, depth));
    default:
      return "...";
  }
}

}  // namespace megalith
