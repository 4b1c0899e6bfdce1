#include "io/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "io/signatures.h"
#include "io/whole_file.h"

namespace megalith {
namespace {

[[noreturn]] void refuse_value(const std::string& origin, const std::string& key, const Json& value,
                               std::string_view wanted) {
  refuse("{}: \"{}\" is {:.60}; it must be {}", origin, key, dump_json(value), wanted);
}

}  // namespace

// Before the value is built: copying and printing it recurse, and three bytes can become eighty.
void check_json_shape(std::string_view text, const std::string& origin) {
  int depth = 0, values = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    values += c == '[' || c == '{' || c == ',';
    if (depth > kDeepestJson)
      refuse("{} nests deeper than {} levels; is it damaged?", origin, kDeepestJson);
    if (values > kMostJsonValues)
      refuse("{} has over {} values; is it damaged?", origin, human_count(kMostJsonValues));
  }
}

Json parse_json(std::string_view text, const std::string& origin) {
  if (const char* encoding = marked_encoding(text))
    refuse("{} is {}; save it as UTF-8", origin, encoding);
  if (compression_of(text) != StreamCompression::kNone)
    refuse("{} is compressed; unpack it with gzip or zstd", origin);
  refuse_binary(origin, text);  // The parser would take a zero byte for the end.
  check_json_shape(text, origin);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // "[json.exception.…] parse error at line …"
    refuse("{} is not valid JSON ({:.200}); mend it or copy it again", origin,
           reason.substr(reason.find(' ') + 1));
  }
}

Json read_json(const fs::path& path) { return parse_json(read_bytes(path), path); }

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string with_member(std::string object, std::string_view key, std::string_view value) {
  if (!value.empty()) object.insert(object.size() - 1, fmt::format(",\"{}\":{}", key, value));
  return object;
}

JsonObject::JsonObject(const Json& object, std::string origin)
    : object_(&object), origin_(std::move(origin)) {
  if (!object.is_object()) refuse("{} is {:.60}; it must be an object", origin_, dump_json(object));
}

bool JsonObject::has(const std::string& key) const {
  const auto entry = object_->find(key);
  return entry != object_->end() && !entry->is_null();
}

const Json& JsonObject::at(const std::string& key) const {
  if (!has(key)) refuse("{} has no \"{}\"; add it, or copy the file again", origin_, key);
  return (*object_)[key];
}

JsonObject JsonObject::object(const std::string& key) const {
  return {at(key), fmt::format("{}: \"{}\"", origin_, key)};
}

const Json& JsonObject::array(const std::string& key) const {
  if (!at(key).is_array()) refuse_value(origin_, key, at(key), "a list");
  return at(key);
}

template <typename T>
T JsonObject::get(const std::string& key) const {
  const Json& value = at(key);
  if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) refuse_value(origin_, key, value, "true or false");
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) refuse_value(origin_, key, value, "a string");
  } else {
    if (!value.is_number()) refuse_value(origin_, key, value, "a number");
    const auto real = value.get<double>();
    if (std::is_integral_v<T> && (real != std::trunc(real) || std::abs(real) >= 0x1p63)) {
      refuse_value(origin_, key, value, "a whole number");
    }
  }
  return value.get<T>();
}

template <typename T>
std::optional<T> JsonObject::find(const std::string& key) const {
  return has(key) ? std::optional(get<T>(key)) : std::nullopt;
}

template bool JsonObject::get(const std::string&) const;
template int64_t JsonObject::get(const std::string&) const;
template double JsonObject::get(const std::string&) const;
template std::string JsonObject::get(const std::string&) const;
template std::optional<bool> JsonObject::find(const std::string&) const;
template std::optional<int64_t> JsonObject::find(const std::string&) const;
template std::optional<double> JsonObject::find(const std::string&) const;
template std::optional<std::string> JsonObject::find(const std::string&) const;

}  // namespace megalith
