// Access to the fields of a row or a message, however its file encodes their values. Errors from
// here do not name the file or the line.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "chat/jinja/value.h"
#include "formats/rows/rows.h"

namespace megalith {

bool same_name(std::string_view a, std::string_view b);  // Ignores case.
bool has_name(std::span<const std::string> names, std::string_view name);
bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words);

// Whether `text` contains `part` by more than chance, because `part` is long or is a whole line.
bool repeats(std::string_view text, std::string_view part);

// A dict that remembers which fields were taken. Null fields and those in `ignored` count as
// absent.
class Fields {
 public:
  // `object` is a dict. `ignored` must outlive this.
  Fields(jinja::Value object, std::span<const std::string> ignored);
  static Fields of_row(const RawRow& row, std::span<const std::string> ignored);

  const jinja::Value& peek(std::string_view name) const;  // Undefined if it is not there.
  const jinja::Value& take(std::string_view name);
  // A table cannot omit a cell, so an empty string or list also counts as no value.
  bool has_value(std::string_view name) const;
  bool has_null(std::string_view name) const;
  bool is_taken(std::string_view name) const;

  std::vector<std::string> keys() const;  // With the null fields.
  std::vector<std::string> names(bool with_empty = true) const;
  std::vector<std::string> taken() const;
  std::vector<std::string> untaken() const;  // Only those that have a value.
  void each_untaken(
      const std::function<void(const std::string&, const jinja::Value&)>& visit) const;
  std::span<const std::string> ignored() const { return ignored_; }

 private:
  std::optional<size_t> index_of(std::string_view name) const;
  bool is_there(size_t index) const;

  jinja::Value object_;
  const jinja::Collection& dict_;
  std::span<const std::string> ignored_;
  std::vector<bool> taken_;
};

[[noreturn]] void refuse_field(std::string_view name, const jinja::Value& value,
                               std::string_view wanted);

// `why` follows the field's name: "is not text".
[[noreturn]] void refuse_unusable(std::string_view name, std::string_view why);

// Parses a cell that holds a list or an object, as JSON or as Python prints it. Any other value is
// returned unchanged.
jinja::Value decoded_cell(const jinja::Value& value);
// Returns a list, or throws an error in which `wanted` describes the expected items.
jinja::Value list_in(std::string_view name, const jinja::Value& value, std::string_view wanted);
// A number gives the digits that it was written with.
std::string text_in(std::string_view name, const jinja::Value& value);
// Reads a number, or a boolean as 1 or 0, which may be written as text in a cell.
std::optional<double> number_in(const jinja::Value& value);
// Whether the value is a setting such as "on" or "high", which some data sets keep under
// "reasoning".
bool is_setting(const jinja::Value& value);
float weight_in(std::string_view name, const jinja::Value& value);

}  // namespace megalith
