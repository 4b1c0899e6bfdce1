// JSON is nearly YAML, so yaml-cpp reads both.
#include "config/dialects/keys.h"

#include <cstdlib>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/dialects/hjson.h"
#include "io/whole_file.h"
#include "io/yaml.h"

namespace megalith {
namespace {

constexpr size_t kMostPipedBytes = 64 << 10, kLongestKey = 256;
constexpr int kMostKeys = 2000;

// A pipe can be read once. Its text is kept in the environment, where a second reading finds it,
// and so do the ranks that this process starts.
std::string variable_for(const fs::path& pipe) {
  std::string name = "MEGALITH_PIPE_";
  for (const char c : pipe.string()) name += fmt::format("{:02X}", uint8_t(c));
  return name;
}

// Nothing unless it decodes to what starts like a JSON object.
std::optional<std::string> from_base64(std::string text) {
  std::ranges::replace(text, '-', '+');
  std::ranges::replace(text, '_', '/');
  const std::vector<unsigned char> bytes = YAML::DecodeBase64(text);
  if (bytes.size() < 2 || bytes[0] != '{') return std::nullopt;
  return std::string(bytes.begin(), bytes.end());
}

// YAML 1.1's spellings of truth, and its underscores in numbers.
std::string plain_value(const YAML::Node& node) {
  if (bool truth = false;
      node.Tag() != "!" && node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, truth)) {
    return truth ? "true" : "false";
  }
  std::string digits = node.Scalar();
  std::erase(digits, '_');
  return node.Tag() != "!" && parse_real(digits) ? digits : node.Scalar();
}

// Slips that YAML takes for a key, so that a setting would be lost or changed in silence.
void check_key(const YAML::Node& key, const YAML::Node& value, const Entry& entry) {
  const std::string& name = key.Scalar();
  if (contains(name, "\u00A0") || contains(name, "\u201C")) {
    refuse("{} holds a no-break space or a curly quote, as on a web page; type the line again",
           entry.where());
  }
  // The 5 of {"lr": 0,5}, or all of {lr:1}.
  const bool is_no_name =
      name.find_first_of("0123456789") == 0 || name.find_first_of(" :=") != std::string::npos;
  if (value.IsNull() && key.Tag() != "!" && is_no_name) {
    refuse(
        "{}:{}: `{}` belongs to no key; write numbers without commas, as in 0.5 and 1000, and "
        "settings as \"key\": value",
        entry.file, entry.line, name);
  }
}

class Flattener {
 public:
  Flattener(std::string file, bool neox) : file_(std::move(file)), neox_(neox) {}

  std::vector<Entry> run(const std::string& text) {
    const YAML::Node root = parse_yaml(text, file_);
    if (!root.IsMap())
      refuse("{} holds no settings; it should be a mapping, such as {{\"key\": 1}}", file_);
    walk(root, "");
    return std::move(entries_);
  }

 private:
  void walk(const YAML::Node& map, const std::string& prefix) {
    std::set<std::string> seen;
    for (const auto& item : map) {
      Entry entry{prefix + item.first.Scalar(), {}, file_, item.first.Mark().line + 1};
      if (++keys_ > kMostKeys || entry.key.size() > kLongestKey) {
        refuse("{}:{} goes past {} keys or {} bytes in one, which no config has; check the path",
               file_, entry.line, human_count(kMostKeys), kLongestKey);
      }
      check_key(item.first, item.second, entry);
      if (neox_ && prefix.empty()) std::ranges::replace(entry.key, '-', '_');
      if (!seen.insert(entry.key).second) {
        if (!neox_) refuse("{} is set twice; keep one", entry.where());
        warn_of("setting-replaced", "{} is set twice, and the last wins", entry.where());
        std::erase_if(entries_, [&](const Entry& earlier) {
          return earlier.key == entry.key || earlier.key.starts_with(entry.key + ".");
        });
      }
      if (item.second.IsMap()) {
        walk(item.second, entry.key + ".");
      } else if (!item.second.IsNull()) {
        gather(item.second, entry);
        entries_.push_back(std::move(entry));
      }
    }
  }

  static void gather(const YAML::Node& node, Entry& entry) {
    if (node.IsSequence()) {
      for (const YAML::Node& item : node) gather(item, entry);
      return;
    }
    entry.values.push_back(node.IsScalar() ? plain_value(node) : node.IsMap() ? "{...}" : "null");
    // No flag can hold one, and a path would end there.
    if (entry.values.back().find('\0') != std::string::npos)
      refuse("{} holds a NUL character; remove it", entry.where());
  }

  std::string file_;
  bool neox_;
  int keys_ = 0;
  std::vector<Entry> entries_;
};

std::string_view top_of(const Entry& entry) {
  return std::string_view(entry.key).substr(0, entry.key.find('.'));
}

}  // namespace

std::string read_config_text(const fs::path& path) {
  if (const char* kept = std::getenv(variable_for(path).c_str())) return kept;
  std::string text = read_text(path, kLargestSettingsFile, Utf8::kUnchecked);
  if (!fs::is_regular_file(path)) {
    if (text.size() > kMostPipedBytes) {
      refuse("{} is a pipe of over {}; save it as a file", path.string(),
             human_bytes(kMostPipedBytes));
    }
    setenv(variable_for(path).c_str(), text.c_str(), /*replace=*/1);
  }
  return text;
}

std::string Entry::where() const { return fmt::format("{}:{}: {}", file, line, key); }

const std::string& Entry::text() const {
  if (values.size() != 1) refuse("{} is a list of {}; give it one value", where(), values.size());
  return values[0];
}

double Entry::number() const { return real_value(where(), text(), {}); }

int64_t Entry::count() const { return integer_value(where(), text(), kSize); }

bool Entry::is_on() const {
  if (text() == "true" || text() == "1") return true;
  if (text() == "false" || text() == "0") return false;
  refuse("{} is '{:.40}'; give it true or false, without quotes", where(), text());
}

bool Entry::is_idle() const {
  return values.empty() || (values.size() == 1 && (values[0] == "false" || values[0].empty() ||
                                                   parse_real(values[0]) == 0));
}

Keys Keys::read_neox(const fs::path& path) {
  Keys keys;
  keys.entries_ = Flattener(path, /*neox=*/true).run(read_config_text(path));
  return keys;
}

Keys Keys::read_deepspeed(const std::string& path_or_base64) {
  std::error_code too_long;
  const auto decoded =
      fs::exists(path_or_base64, too_long) ? std::nullopt : from_base64(path_or_base64);
  const std::string file = decoded ? "--deepspeed_config" : path_or_base64;
  const std::string yaml =
      hjson_as_yaml(decoded ? *decoded : read_config_text(path_or_base64), file);
  Keys keys;
  keys.entries_ = Flattener(file, /*neox=*/false).run(yaml);
  return keys;
}

void Keys::merge(const Keys& other) {
  for (const Entry& entry : other.entries_) {
    const auto earlier = std::ranges::find(entries_, top_of(entry), top_of);
    if (earlier == entries_.end()) continue;
    refuse(
        "{}:{} and {}:{} both set {}, which GPT-NeoX refuses too; keep it in one file, or override "
        "it with a flag",
        earlier->file, earlier->line, entry.file, entry.line, top_of(entry));
  }
  entries_.insert(entries_.end(), other.entries_.begin(), other.entries_.end());
}

void Keys::lift(const std::string& block) {
  for (Entry& entry : entries_) {
    if (!entry.key.starts_with(block + ".")) continue;
    const std::string key = entry.key.substr(block.size() + 1);
    if (find(key))
      refuse("{} is also set at the top, on line {}; keep one", entry.where(), find(key)->line);
    entry.key = key;
  }
}

const Entry* Keys::find(std::string_view key) const {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  return found == entries_.end() || is_auto(key) ? nullptr : &*found;
}

bool Keys::is_auto(std::string_view key) const {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  return found != entries_.end() && found->values == Values{"auto"};
}

}  // namespace megalith
