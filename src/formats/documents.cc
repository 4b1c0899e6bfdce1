#include "formats/documents.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

namespace ondemand = simdjson::ondemand;

constexpr std::string_view kSpace = " \t\r\n";
constexpr size_t kLongestObject = 256 << 20;
constexpr size_t kMostParts = 1 << 20;  // An object's keys, or the strings under one of them.

// In lower case, and without the compression's.
std::string extension_of(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  const bool compressed = extension == ".gz" || extension == ".zst" || extension == ".zstd";
  return compressed ? extension_of(path.stem()) : extension;
}

std::string excerpt(std::string_view text) {
  text = text.substr(0, text.substr(0, 40).find_first_of("\r\n")).substr(0, 40);
  return printable(text.substr(0, whole_characters(text)));
}

// `text` starts on `line`.
void check_utf8(std::string_view text, const std::string& path, int64_t line) {
  if (simdjson::validate_utf8(text.data(), text.size())) return;
  for (size_t end = 0;
       (end = text.find('\n')) != text.npos && simdjson::validate_utf8(text.data(), end); ++line) {
    text.remove_prefix(end + 1);
  }
  refuse(
      "{}, line {}: this is not UTF-8; save the file as UTF-8, or convert it from its encoding, "
      "as in `iconv -f WINDOWS-1252 -t UTF-8`",
      path, line);
}

// False if the value is neither a string nor a list of them. Stops once there are too many.
bool read_field(ondemand::value value, Field& field) {
  field.clear();
  const auto add = [&](ondemand::value item) {
    if (item.type() != ondemand::json_type::string) return false;
    field.emplace_back(item.get_string().value());
    return true;
  };
  if (value.type() != ondemand::json_type::array) return add(value);
  for (auto item : value.get_array()) {
    if (!add(item.value())) return false;
    if (field.size() > kMostParts) break;
  }
  return true;
}

}  // namespace

// The On Demand parser skips other keys' values, so Python's NaN or a huge number there is no harm.
struct DocumentReader::Parser {
  ondemand::parser json;
  std::string padded;

  ondemand::document parse(std::string_view object) {
    padded.assign(object).append(simdjson::SIMDJSON_PADDING, ' ');
    return json.iterate(padded.data(), object.size(), padded.size());
  }
};

bool is_table_name(const fs::path& path) {
  return extension_of(path) == ".csv" || extension_of(path) == ".tsv";
}

bool is_plain_text_name(const fs::path& path) { return extension_of(path) == ".txt"; }

DocumentReader::DocumentReader(const fs::path& path)
    : path_(path), keys_{"text"}, stream_(path), parser_(std::make_unique<Parser>()) {
  const std::string extension = extension_of(path);
  json_ =
      extension == ".json" || extension == ".jsonl" || extension == ".ndjson" || looks_like_json();
}

DocumentReader::DocumentReader(const fs::path& path, std::vector<std::string> keys)
    : DocumentReader(path) {
  keys_ = std::move(keys);
  if (is_table_name(path)) {
    refuse("{} is a table; write its text column as JSON Lines, or name it .txt to take it whole",
           path_);
  }
  if (json_ && is_plain_text_name(path)) {
    warn("{} looks like JSON, and is read as plain text; name it .jsonl to read its \"{}\"", path_,
         keys_.front());
    json_ = false;
  }
}

DocumentReader::~DocumentReader() = default;

// Whether `count` unconsumed bytes are there, after reading more if need be.
bool DocumentReader::has(size_t count) {
  while (buffer_.size() - at_ < count) {
    buffer_.erase(0, std::exchange(at_, 0));
    if (!stream_.read(buffer_)) return false;
  }
  return true;
}

void DocumentReader::consume(size_t count) {
  const std::string_view part = std::string_view(buffer_).substr(at_, count);
  for (size_t i = 0; (i = part.find('\n', i)) != std::string_view::npos; ++i) ++line_;
  at_ += count;
}

bool DocumentReader::looks_like_json() {
  std::string start;
  for (size_t i = 0; i < 4096 && start.size() < 3 && has(i + 1); ++i) {
    if (kSpace.find(buffer_[i]) == std::string_view::npos) start += buffer_[i];
  }
  return start.starts_with("{\"") || start == "[{\"";
}

bool DocumentReader::read_text(std::string& text) {
  // A character, or a "\r\n", may be cut by the end of what has been read.
  constexpr size_t kEnough = 8;
  const bool more = has(kEnough);
  std::string_view piece = std::string_view(buffer_).substr(at_);
  if (more) piece = piece.substr(0, whole_characters(piece) - piece.ends_with('\r'));
  if (piece.empty()) return false;
  check_utf8(piece, path_, line_);
  consume(piece.size());
  for (size_t end = 0; (end = piece.find('\r')) != std::string_view::npos;) {
    text.append(piece.substr(0, end)) += '\n';
    piece.remove_prefix(end + (piece.substr(end).starts_with("\r\n") ? 2 : 1));
  }
  text += piece;
  return true;
}

bool DocumentReader::skip_to_object() {
  while (has(1) && buffer_[at_] != '{') {
    has(64);
    const std::string_view rest = std::string_view(buffer_).substr(at_);
    if (rest.starts_with("\xEF\xBB\xBF")) {  // `cat` leaves each file's byte-order mark.
      consume(3);
      continue;
    }
    if (rest[0] == (in_list_ ? ']' : '[')) {
      in_list_ = !in_list_;
    } else if (rest[0] != ',' && kSpace.find(rest[0]) == std::string_view::npos) {
      refuse(
          "{}, line {}: `{}` is not a JSON object such as {{\"{}\": \"...\"}}; mend the line, "
          "or name the file .txt if it is plain text",
          path_, line_, excerpt(rest), keys_.front());
    }
    consume(1);
  }
  if (!has(1) && in_list_) {
    refuse("{} is truncated: its list is still open at line {}; copy it again", path_, line_);
  }
  return has(1);
}

// Up to the matching brace. A broken object is given up early, lest it swallow the whole file.
size_t DocumentReader::object_length() {
  bool quoted = false;
  size_t length = 0;
  for (int64_t depth = 0; has(length + 1);) {
    length += std::strcspn(&buffer_[at_ + length], quoted ? "\"\\\n" : "\"{}\n");
    if (length > kLongestObject) {
      refuse("{}, line {}: the object `{}` runs past {}; write one object for each document", path_,
             line_, excerpt(std::string_view(buffer_).substr(at_)), human_bytes(kLongestObject));
    }
    if (at_ + length == buffer_.size()) continue;
    const char c = buffer_[at_ + length++];
    if (c == '\\') ++length;
    if (c == '"') quoted = !quoted;
    if (c == '{') ++depth;
    if (c == '}' && --depth == 0) return length;
    if (c == '\n' && (quoted || (has(length + 1) && buffer_[at_ + length] == '{'))) break;
  }
  refuse(
      "{}, line {}: the object `{}` is cut off, or a string in it holds a raw line break; mend "
      "or remove the line, or copy the file again",
      path_, line_, excerpt(std::string_view(buffer_).substr(at_)));
}

bool DocumentReader::read_unparsed(std::string& object, int64_t& line) {
  if (!skip_to_object()) return false;
  const size_t length = object_length();
  object.assign(buffer_, at_, length);
  check_utf8(object, path_, line = line_);
  consume(length);
  return true;
}

bool DocumentReader::read_object(std::vector<Field>& fields) {
  if (!skip_to_object()) return false;
  const size_t length = object_length();
  const std::string_view object = std::string_view(buffer_).substr(at_, length);
  fields.resize(keys_.size());
  std::vector<std::string> present;
  try {
    ondemand::document document = parser_->parse(object);
    for (ondemand::field member : document.get_object()) {
      const std::string& key = present.emplace_back(member.unescaped_key().value());
      const auto wanted = std::ranges::find(keys_, key);
      if (wanted != keys_.end() && !read_field(member.value(), fields[wanted - keys_.begin()])) {
        refuse(
            "{}, line {}: \"{}\" is not a string or a list of strings; mend or remove the line, "
            "or name another key with --json-keys",
            path_, line_, key);
      }
      if (present.size() > kMostParts ||
          (wanted != keys_.end() && fields[wanted - keys_.begin()].size() > kMostParts)) {
        refuse("{}, line {}: the object has over {} keys or strings; divide it into documents",
               path_, line_, human_count(kMostParts));
      }
    }
  } catch (const simdjson::simdjson_error& error) {
    check_utf8(object, path_, line_);
    refuse("{}, line {}: `{}` is not valid JSON ({}); mend or remove the line", path_, line_,
           excerpt(object),
           error.error() == simdjson::STRING_ERROR ? "a bad escape, or half a surrogate pair"
                                                   : error.what());
  }
  for (const std::string& key : keys_) {
    if (std::ranges::find(present, key) != present.end()) continue;
    refuse(
        "{}, line {}: there is no key \"{}\", only [{:.300}]; name the one that holds the text "
        "with --json-keys",
        path_, line_, key, join(present, ", "));
  }
  consume(length);
  return true;
}

}  // namespace megalith
