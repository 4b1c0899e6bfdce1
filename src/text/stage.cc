#include "text/stage.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace megalith {
namespace {

void flatten(const JsonObject& step, const std::string& list, std::vector<JsonObject>& steps) {
  if (step.get<std::string>("type") != "Sequence") {
    steps.push_back(step);
    return;
  }
  allow_keys(step, {"type", list});
  for (const Json& inner : step.array(list)) flatten({inner, step.origin()}, list, steps);
}

}  // namespace

std::vector<JsonObject> steps_of(const JsonObject& parent, const std::string& key,
                                 const std::string& list) {
  std::vector<JsonObject> steps;
  if (parent.has(key)) flatten(parent.object(key), list, steps);
  return steps;
}

void allow_keys(const JsonObject& object, std::initializer_list<std::string_view> keys) {
  for (const auto& [key, value] : object.json().items()) {
    if (!value.is_null() && std::ranges::find(keys, key) == keys.end()) {
      refuse_setting(object, key, "null");
    }
  }
}

void refuse_setting(const JsonObject& object, const std::string& key, std::string_view supported) {
  refuse(
      "{}: \"{}\" is {:.80}, and Megalith supports only {}; change it, or tokenise the data "
      "with another tool and pass its .bin and .idx",
      object.origin(), key, dump_json(object.at(key)), supported);
}

}  // namespace megalith
