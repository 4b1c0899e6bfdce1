// Typed access to a config.json. It remembers which keys were asked for, so that the rest can be
// listed as having no effect. A key that is absent or null gives `fallback`.
#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include "base/strings.h"
#include "io/json.h"

namespace megalith {

class ConfigReader {
 public:
  // `lacking` collects the settings that Megalith does not implement, so that one error can name
  // them all.
  ConfigReader(JsonObject object, std::vector<std::string>& lacking)
      : object_(std::move(object)), lacking_(lacking) {}

  const JsonObject& use(const std::string& key) {
    used_.insert(key);
    return object_;
  }
  // Whether the key is there, and is neither null nor an empty list or object.
  bool holds(const std::string& key) { return use(key).has(key) && !object_.at(key).empty(); }
  int64_t size(const std::string& key) { return use(key).get<int64_t>(key); }
  int64_t size(const std::string& key, int64_t fallback) { return use(key).get(key, fallback); }
  double real(const std::string& key, double fallback) { return use(key).get(key, fallback); }
  bool flag(const std::string& key, bool fallback) { return use(key).get(key, fallback); }
  std::string word(const std::string& key, const std::string& fallback) {
    return use(key).get(key, fallback);
  }
  double probability(const std::string& key, double fallback) {
    const double value = real(key, fallback);
    if (value < 0 || value >= 1) unsupported(key, "use a probability from 0 to below 1");
    return value;
  }

  const std::string& origin() const { return object_.origin(); }

  // The reading goes on, so the caller must go on with some harmless value.
  void unsupported(const std::string& key, std::string_view way_out) const {
    const std::string text =
        fmt::format("\"{}\" is {:.80}, which Megalith does not implement; {}", key,
                    dump_json(object_.json().value(key, Json())), way_out);
    if (std::ranges::count(lacking_, text) == 0) lacking_.push_back(text);
  }

  std::vector<std::string> unused() const {
    std::vector<std::string> keys;
    for (const auto& item : object_.json().items()) {
      if (!used_.contains(item.key()) && !item.value().is_null()) keys.push_back(item.key());
    }
    return keys;
  }

 private:
  JsonObject object_;
  std::vector<std::string>& lacking_;
  // These keys only describe the file, so they count as used from the start.
  std::set<std::string> used_{"_name_or_path",    "architectures",        "auto_map",
                              "bos_token_id",     "cache_implementation", "dtype",
                              "eos_token_id",     "model_type",           "pad_token_id",
                              "torch_dtype",      "transformers_version", "use_cache",
                              "initializer_range"};
};

}  // namespace megalith
