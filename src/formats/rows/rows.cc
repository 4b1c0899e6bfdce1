#include "formats/rows/rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/rows/columnar.h"
#include "io/bad_row.h"

namespace megalith {
namespace {

constexpr size_t kHead = 1 << 20;  // Enough for a header and some rows.

std::string with_null_for_nan(std::string_view text) {
  std::string json;
  for (bool quoted = false; !text.empty();) {
    size_t word = 0;
    for (const std::string_view nan : {"NaN", "-Infinity", "Infinity"}) {
      if (!quoted && text.starts_with(nan)) word = nan.size();
    }
    if (text[0] == '"') quoted = !quoted;
    const std::string_view part = text.substr(0, word > 0 ? word : text[0] == '\\' ? 2 : 1);
    json += word > 0 ? "null" : part;
    text.remove_prefix(part.size());
  }
  return json;
}

}  // namespace

std::string_view RawRow::strict_json(std::string& storage) const {
  const bool may_be_pythons = json.find("NaN") != json.npos || json.find("Infinity") != json.npos;
  return may_be_pythons ? storage = with_null_for_nan(json) : json;
}

// Outside its strings, JSON's line breaks are white space.
std::string RawRow::on_one_line() const {
  std::string storage, line(strict_json(storage));
  std::ranges::replace_if(
      line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  return line;
}

RowReader::RowReader(const fs::path& path, HeaderTest is_header, ReaderVersion reading)
    : path_(on_one_line(path)), is_header_(std::move(is_header)), reading_(reading) {
  if (const auto format = columnar_format(path)) {
    columnar_ = std::make_unique<ColumnarReader>(path, *format);
  } else {
    text_ = std::make_unique<DocumentReader>(path, reading);
  }
  if (is_json() || is_table_name(path)) is_table_ = !is_json();
}

RowReader::~RowReader() = default;

bool RowReader::is_table() {
  if (!is_table_) {
    is_table_ = reading_ == ReaderVersion::kCurrent &&
                TableReader::is_table(text_->head(kHead), is_header_);
  }
  return *is_table_;
}

TableReader& RowReader::table() {
  if (table_) return *table_;
  const auto source = [this](std::string& bytes) {
    return reading_ == ReaderVersion::kCurrent ? text_->read_bytes(bytes) : text_->read_text(bytes);
  };
  table_ = std::make_unique<TableReader>(path_, source, is_header_);
  const int64_t line = table_->header_line();
  const std::string header = join(table_->names(), ",");
  if (const auto fault = fault_in_text(header, path_, std::max<int64_t>(line, 1), reading_))
    refuse("{}", *fault);
  if (line > 0) info("{}: the header is taken to be line {}", path_, line);
  return *table_;
}

const std::vector<std::string>& RowReader::columns() {
  return columnar_ ? columnar_->columns() : table().names();
}

void RowReader::keep_only(const std::vector<std::string>& names) {
  kept_ = names;
  if (columnar_) columnar_->keep_only(names);
}

// Spreadsheets leave many columns unnamed, and those are never selected.
void RowReader::check_names() {
  std::set<std::string_view> seen;
  for (const std::string& name : table().names()) {
    const bool wanted = kept_.empty() || std::ranges::count(kept_, name) > 0;
    const bool first = seen.insert(name).second;
    if (wanted && !first && !name.empty() && reading_ == ReaderVersion::kCurrent)
      refuse("{} has two columns named \"{}\"; rename or remove one", path_, on_one_line(name));
    keys_.push_back(wanted && first ? dump_json(name) + ":" : "");
  }
}

bool RowReader::read(RawRow& row) {
  if (columnar_) return columnar_->read(row.json, row.line);
  if (text_->is_json()) return text_->read_unparsed(row.json, row.line);
  if (keys_.empty()) check_names();
  TableReader::Cells cells;
  if (!table().read(cells, row.line)) return false;
  row.json.assign(1, '{');
  for (size_t i = 0; i < cells.size(); ++i) {
    if (keys_[i].empty()) continue;
    if (const auto fault = fault_in_text(cells[i], path_, row.line, reading_)) throw BadRow(*fault);
    if (row.json.size() > 1) row.json += ',';
    row.json.append(keys_[i]).append(dump_json(std::move(cells[i])));
  }
  row.json += '}';
  return true;
}

std::string RowReader::place(int64_t line) const {
  return fmt::format("{} {}", columnar_ ? "row" : "line", line);
}

int64_t RowReader::file_position() const {
  return columnar_ ? columnar_->file_position() : text_->file_position();
}

bool looks_like_table(const fs::path& path, const HeaderTest& is_header) {
  if (std::error_code unreadable; !fs::is_regular_file(path, unreadable))
    return is_table_name(path);
  return !columnar_format(path) && RowReader(path, is_header).is_table();
}

}  // namespace megalith
