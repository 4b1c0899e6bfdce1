#include "data/examples/forms/fields.h"

#include <strings.h>

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "chat/jinja/json.h"
#include "chat/jinja/operators.h"
#include "formats/rows/python_literal.h"

namespace megalith {
namespace {

using jinja::Value;

constexpr size_t kLongestRow = 64 << 20;

bool is_empty(const Value& value) {
  return (value.as_text() || value.as_collection()) && !value.truthy();
}

}  // namespace

bool same_name(std::string_view a, std::string_view b) {
  return a.size() == b.size() && strncasecmp(a.data(), b.data(), a.size()) == 0;
}

bool has_name(std::span<const std::string> names, std::string_view name) {
  return std::ranges::any_of(names, [&](const auto& each) { return same_name(each, name); });
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view each) { return same_name(word, each); });
}

bool repeats(std::string_view text, std::string_view part) {
  constexpr size_t kLong = 16;
  part = trimmed(part);
  if (part.size() >= kLong) return jinja::find_text(text, part) != text.npos;
  // A line may have a label in front, as in "Input: 7" or "B) 7".
  return part.empty() || std::ranges::any_of(split(text, '\n'), [&](const std::string& line) {
           if (!trimmed(line).ends_with(part)) return false;
           const auto label = trimmed(trimmed(line).substr(0, trimmed(line).size() - part.size()));
           return label.empty() ||
                  (label.size() < kLong && contains(":.)-", label.substr(label.size() - 1)));
         });
}

Fields::Fields(Value object, std::span<const std::string> ignored)
    : object_(std::move(object)),
      dict_(*object_.as_dict()),
      ignored_(ignored),
      taken_(dict_.keys.size()) {}

Fields Fields::of_row(const RawRow& row, std::span<const std::string> ignored) {
  if (row.json.size() > kLongestRow)
    refuse("the row is longer than {}; divide it", human_bytes(kLongestRow));
  std::string storage;
  Value object = jinja::from_json(row.strict_json(storage), "the row");
  if (!object.as_dict()) refuse("the row is not a JSON object; mend or remove it");
  return {std::move(object), ignored};
}

bool Fields::is_there(size_t index) const {
  return !dict_.values[index].is_null() && !has_name(ignored_, dict_.keys[index]);
}

// An exact match takes precedence over a case-insensitive one.
std::optional<size_t> Fields::index_of(std::string_view name) const {
  std::optional<size_t> found;
  for (size_t i = 0; i < dict_.keys.size(); ++i) {
    if (same_name(dict_.keys[i], name) && is_there(i) && (!found || dict_.keys[i] == name))
      found = i;
  }
  return found;
}

const Value& Fields::peek(std::string_view name) const {
  static const Value absent;
  const auto index = index_of(name);
  return index ? dict_.values[*index] : absent;
}

const Value& Fields::take(std::string_view name) {
  if (const auto index = index_of(name)) taken_[*index] = true;
  return peek(name);
}

bool Fields::has_value(std::string_view name) const {
  const Value& value = peek(name);
  return !value.is_null() && !is_empty(value) && !(value.as_text() && value.text().bytes == "[]");
}

bool Fields::has_null(std::string_view name) const {
  return has_name(dict_.keys, name) && !has_name(ignored_, name) && !has_value(name);
}

bool Fields::is_taken(std::string_view name) const {
  const auto index = index_of(name);
  return index && taken_[*index];
}

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  std::ranges::copy_if(dict_.keys, std::back_inserter(keys),
                       [&](const std::string& key) { return !has_name(ignored_, key); });
  return keys;
}

std::vector<std::string> Fields::names(bool with_empty) const {
  std::vector<std::string> names;
  for (size_t i = 0; i < dict_.keys.size(); ++i) {
    if (is_there(i) && (with_empty || !is_empty(dict_.values[i]))) names.push_back(dict_.keys[i]);
  }
  return names;
}

std::vector<std::string> Fields::taken() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < dict_.keys.size(); ++i) {
    if (taken_[i]) names.push_back(dict_.keys[i]);
  }
  return names;
}

void Fields::each_untaken(
    const std::function<void(const std::string&, const Value&)>& visit) const {
  for (size_t i = 0; i < dict_.keys.size(); ++i) {
    if (!taken_[i] && is_there(i) && !is_empty(dict_.values[i]))
      visit(dict_.keys[i], dict_.values[i]);
  }
}

std::vector<std::string> Fields::untaken() const {
  std::vector<std::string> names;
  each_untaken([&](const std::string& name, const Value&) { names.push_back(name); });
  return names;
}

void refuse_unusable(std::string_view name, std::string_view why) {
  refuse("\"{:.80}\" {}; mend the row, or do without that field by --ignore-fields {:.80}", name,
         why, shell_quoted(name));
}

void refuse_field(std::string_view name, const Value& value, std::string_view wanted) {
  constexpr size_t kLarge = 1 << 20;
  const std::string shown = value.is_null()           ? "null"
                            : value.weight() > kLarge ? std::string(value.type_name())
                                                      : jinja::to_json(value).bytes;
  refuse("\"{}\" is {:.60}, and must be {}; mend or remove the row", name, shown, wanted);
}

Value decoded_cell(const Value& value) {
  const std::string_view cell = value.as_text() ? trimmed(value.text().bytes) : "";
  if (!cell.starts_with('[') && !cell.starts_with('{') && !cell.starts_with("array(")) return value;
  if (auto decoded = jinja::try_json(cell)) return *decoded;
  const auto json = python_literal_to_json(cell);
  return json ? jinja::from_json(*json, "a cell") : value;
}

Value list_in(std::string_view name, const Value& value, std::string_view wanted) {
  Value list = decoded_cell(value);
  if (list.as_text() && list.text().bytes.starts_with('['))
    jinja::from_json(list.text().bytes, fmt::format("\"{}\"", name));  // Throws the parse error.
  if (!list.as_list()) refuse_field(name, value, wanted);
  return list;
}

std::string text_in(std::string_view name, const Value& value) {
  if (const jinja::Text* text = value.as_text()) return text->bytes;
  if (const jinja::Decimal* number = value.as_decimal()) return number->digits;
  if (value.is_number()) return jinja::to_json(value).bytes;
  if (!value.as_list()) refuse_field(name, value, "text");
  std::string text;
  for (const Value& part : value.as_list()->values) {
    const Value* piece = part.as_dict() ? part.as_dict()->find("text") : &part;
    // Several strings may be alternatives, or turns.
    if (!piece || !piece->as_text() || (part.as_text() && value.as_list()->values.size() > 1))
      refuse_field(name, value, "one text");
    text += piece->text().bytes;
  }
  return text;
}

std::optional<double> number_in(const Value& value) {
  if (value.is_number()) return value.real();
  if (!value.as_text()) return std::nullopt;
  const std::string_view cell = trimmed(value.text().bytes);
  return same_name(cell, "true") ? 1 : same_name(cell, "false") ? 0 : parse_real(cell);
}

bool is_setting(const Value& value) {
  return number_in(value) ||
         (value.as_text() &&
          is_one_of(value.text().bytes, {"on", "off", "none", "low", "medium", "high"}));
}

float weight_in(std::string_view name, const Value& value) {
  constexpr double kLeast = 1e-6, kMost = 1e6;  // Products and sums of them stay well inside fp32.
  const double weight = number_in(value).value_or(-1);
  if (weight != 0 && (weight < kLeast || weight > kMost))
    refuse_field(name, value, "true, false, 0, or a weight from 1e-6 to 1e6");
  return float(weight);
}

}  // namespace megalith
