#include "model/config/family.h"

#include <algorithm>

#include "family_list.h"  // Made by the build.

namespace megalith {

#define MEGALITH_DECLARE(name) Family name##_family();
MEGALITH_FOR_EACH_FAMILY(MEGALITH_DECLARE)

TensorNames TensorNames::with(const std::vector<NameRule>& others) && {
  std::erase_if(rules, [&](const NameRule& rule) {
    return std::ranges::count(others, rule.ours, &NameRule::ours) > 0;
  });
  rules.insert(rules.end(), others.begin(), others.end());
  return std::move(*this);
}

std::span<const Family> families() {
#define MEGALITH_CALL(name) name##_family(),
  static const Family all[] = {MEGALITH_FOR_EACH_FAMILY(MEGALITH_CALL)};
  return all;
}

const Family* find_family(std::string_view model_type) {
  const auto found = std::ranges::find(families(), model_type, &Family::model_type);
  return found == families().end() ? nullptr : &*found;
}

}  // namespace megalith
