// What a pickle describes, as plain data. An object is the record of a call that was never made.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace megalith {

// Values may share one another and form cycles, so nothing here recurses without a bound. Asking
// for what is not there gives None, and so lookups chain: root["args"]["hidden_size"].
struct PyValue {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInteger,
    kReal,
    kText,
    kBytes,  // Also an integer too long for 64 bits.
    kList,   // Also a tuple or a set.
    kDict,
    kGlobal,      // `text` is "module.name".
    kObject,      // maker(*arguments), then given `state` and perhaps items.
    kPersistent,  // `arguments` names something outside the pickle, such as a tensor's storage.
  };

  // A pickle can reference one long text any number of times, so no text is copied or compared
  // beyond this length.
  static constexpr size_t kLongestName = 400;

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
  std::vector<const PyValue*> items;  // Of a dict: keys and values in turn.
  const PyValue *maker = nullptr, *arguments = nullptr, *state = nullptr;
  mutable std::unique_ptr<std::map<std::string_view, const PyValue*>> by_key;  // Made on demand.

  static const PyValue& none();
  std::string_view name() const { return text.substr(0, kLongestName); }
  bool is_none() const { return kind == Kind::kNone; }
  bool is_true() const;  // As Python's bool().
  bool is_global(std::string_view global) const { return kind == Kind::kGlobal && text == global; }
  bool is_made_by(std::string_view global) const { return maker && maker->is_global(global); }

  const PyValue& operator[](std::string_view key) const;  // A dict's value or an attribute.
  const PyValue& item(size_t index) const;
  const PyValue& argument(size_t index) const;
  // A dict's, or an object's attributes, in order.
  std::vector<std::pair<const PyValue*, const PyValue*>> entries() const;

  std::optional<int64_t> count() const;  // An integer from 0 to 2^53.
  std::optional<double> number() const;  // A finite one.
  // A list of at most so many counts, or a torch.Size.
  std::optional<std::vector<int64_t>> counts(size_t most = 64) const;

  // Much as Python would print it, cut short. Text has no quotes.
  std::string str(int depth = 2) const;
};

}  // namespace megalith
