// Small JSON files (configs, manifests), read with errors that name the file and the key.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"
#include "io/whole_file.h"

namespace megalith {

using Json = nlohmann::json;

// The largest tokenizers have a third of these values.
inline constexpr int kDeepestJson = 128, kMostJsonValues = 10'000'000;
// Refuses a text that is past those limits, without parsing it.
void check_json_shape(std::string_view text, const std::string& origin);

// `origin` names the text in errors. Skips a byte-order mark, and checks the shape.
Json parse_json(std::string_view text, const std::string& origin);
Json read_json(const fs::path& path);  // A file of at most kLargestSmallFile.

// Replaces invalid UTF-8 where Json::dump would throw. A negative indent gives one line.
std::string dump_json(const Json& value, int indent = -1);

// Adds a member to the text of an object that has some. `value` is JSON, which keeps its key order
// and its digits. If it is empty, nothing is added.
std::string with_member(std::string object, std::string_view key, std::string_view value);

// Typed access to an object that a user may have edited. The object must outlive this view.
// T is bool, int64_t, double or std::string. A null value counts as absent.
class JsonObject {
 public:
  JsonObject(const Json& object, std::string origin);

  template <typename T>
  std::optional<T> find(const std::string& key) const;
  template <typename T>
  T get(const std::string& key) const;
  template <typename T>
  T get(const std::string& key, const T& fallback) const {
    return find<T>(key).value_or(fallback);
  }

  bool has(const std::string& key) const;
  const Json& at(const std::string& key) const;
  JsonObject object(const std::string& key) const;
  const Json& array(const std::string& key) const;

  const Json& json() const { return *object_; }
  const std::string& origin() const { return origin_; }

 private:
  const Json* object_;
  std::string origin_;
};

}  // namespace megalith
