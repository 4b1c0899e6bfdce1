// Typed access to the arguments that Megatron stores in a checkpoint.
#pragma once

#include "checkpoint/megatron/args.h"

namespace megalith {

class StoredArgs {
 public:
  using Names = std::initializer_list<std::string_view>;

  StoredArgs(const PyValue& args, const std::string& origin) : args_(args), origin_(origin) {}

  const std::string& origin() const { return origin_; }
  const PyValue& operator[](std::string_view name) const { return args_[name]; }
  bool flag(std::string_view name, bool fallback = false) const {
    return args_[name].is_none() ? fallback : args_[name].is_true();
  }
  int64_t size(Names names, std::optional<int64_t> fallback = {}) const {
    return stored_size(args_, names, fallback, origin_);
  }
  double real(Names names, double fallback, Range range = {1e-30, 1e30}) const {
    for (const std::string_view name : names) {
      if (args_[name].is_none()) continue;
      const auto value = args_[name].number();
      if (!value || *value < range.least || *value > range.most) unsupported(name, "out of range");
      return *value;
    }
    return fallback;
  }
  [[noreturn]] void unsupported(std::string_view name, std::string_view meaning) const {
    not_loaded(
        "{}: its argument {} is {} ({}), which Megalith does not implement; use a model "
        "without it",
        origin_, name, args_[name].str(), meaning);
  }

 private:
  const PyValue& args_;
  const std::string& origin_;
};

}  // namespace megalith
