#include "formats/rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

constexpr std::string_view kDelimiters = ",;\t|";
constexpr int kMostTitleRows = 16;
constexpr size_t kLongestRow = 64 << 20, kMostColumns = 1 << 16;
constexpr size_t kMostKept = 1 << 20;  // Of the rows that have been read, in the buffer.

bool is_blank(const std::string& cell) { return cell.find_first_not_of(" \t\n") == cell.npos; }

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

Json RawRow::parse() const {
  const bool may_be_pythons = json.find("NaN") != json.npos || json.find("Infinity") != json.npos;
  return parse_json(may_be_pythons ? with_null_for_nan(json) : json, "the row");
}

RowReader::RowReader(const fs::path& path, HeaderTest is_header)
    : path_(path), is_header_(std::move(is_header)), file_(path) {}

bool RowReader::has(size_t index) {
  while (index >= buffer_.size()) {
    if (buffer_.size() > kMostKept + kLongestRow) {
      refuse("{}, line {}: the row runs past {}; look for a quote that is never closed", path_,
             place_.line, human_bytes(kLongestRow));
    }
    if (!file_.read_text(buffer_)) return false;
  }
  return true;
}

// False, with nothing consumed, unless the cell is a quoted one from its start to its end.
bool RowReader::read_quoted(std::string& cell) {
  size_t at = place_.at;
  while (has(at) && buffer_[at] == ' ') ++at;
  if (!has(at) || buffer_[at] != '"') return false;
  // A tab-separated file often has no quoting, and a cell may then open with a quotation.
  const bool must_close = delimiter_ != '\t' && (at == place_.at || spaced_);
  std::string text;
  bool closed = false;
  for (++at; !closed && has(at); ++at) {
    closed = buffer_[at] == '"' && !(has(at + 1) && buffer_[at + 1] == '"');
    if (!closed) text += buffer_[at += buffer_[at] == '"'];
  }
  while (has(at) && buffer_[at] == ' ') ++at;
  if (!closed || (has(at) && buffer_[at] != delimiter_ && buffer_[at] != '\n')) {
    bad_quote_ |= must_close;
    return false;
  }
  place_ = {at, place_.line + std::ranges::count(text, '\n')};
  cell = std::move(text);
  return true;
}

bool RowReader::read_cells(Cells& cells) {
  cells.clear();
  bad_quote_ = false;
  if (!has(place_.at)) return false;
  for (size_t& at = place_.at;;) {
    std::string& cell = cells.emplace_back();
    if (cells.size() == kMostColumns || !read_quoted(cell)) {
      if (spaced_ && cells.size() > 1 && has(at) && buffer_[at] == ' ') ++at;
      // Not refused here: under a delimiter that is only being tried, one cell can be so many.
      const char end = cells.size() < kMostColumns ? delimiter_ : '\n';
      while (has(at) && buffer_[at] != end && buffer_[at] != '\n') cell += buffer_[at++];
    }
    if (!has(at) || buffer_[at++] == '\n') break;
  }
  ++place_.line;
  return true;
}

// The next row that is not blank, as names.
bool RowReader::read_names() {
  spaced_ = false;
  do {
    if (!read_cells(names_)) return false;
  } while (std::ranges::all_of(names_, is_blank));
  spaced_ = names_.size() > 1 && names_[1].starts_with(' ');
  for (std::string& name : names_) name = std::string(trimmed(name));
  return true;
}

// The first row that passes the test, or else the first row, with the delimiter that gives it the
// most columns.
void RowReader::find_header() {
  struct Choice {
    bool passes = false;
    int titles = 0;
    size_t columns = 0;
    char delimiter = 0;

    auto merit() const { return std::tuple(passes, -titles, columns); }
  } best{.delimiter = ','};
  for (const char delimiter : kDelimiters) {
    place_ = {};
    delimiter_ = delimiter;
    for (int titles = 0; titles <= kMostTitleRows && read_names(); ++titles) {
      const Choice choice{is_header_(names_), titles, names_.size(), delimiter};
      if (choice.merit() > best.merit()) best = choice;
      if (choice.passes) break;
    }
  }
  if (best.columns == kMostColumns) {
    refuse("{} has {} columns or more; is it a table?", path_, human_count(kMostColumns));
  }
  place_ = {};
  delimiter_ = best.delimiter;
  for (int i = 0; i <= best.titles; ++i) read_names();
  if (best.titles > 0) info("{}: the header is taken to be line {}", path_, place_.line - 1);
}

bool RowReader::read(RawRow& row) {
  if (is_json()) return file_.read_unparsed(row.json, row.line);
  if (delimiter_ == 0) find_header();
  for (Cells cells; row.line = place_.line, read_cells(cells);) {
    if (place_.at > kMostKept) buffer_.erase(0, std::exchange(place_.at, 0));
    // Files that were joined repeat their byte-order mark and their header.
    if (cells[0].starts_with("\xEF\xBB\xBF")) cells[0].erase(0, 3);
    if (std::ranges::all_of(cells, is_blank) || cells == names_) continue;
    if (bad_quote_) {
      refuse(
          "{}, line {}: a quoted cell is not closed where it ends; write each \" inside a cell as "
          "\"\", or copy the file again",
          path_, row.line);
    }
    while (cells.size() > names_.size() && is_blank(cells.back())) cells.pop_back();
    // One column has no delimiter to tell from its punctuation.
    if (names_.size() == 1) cells = {join(cells, {&delimiter_, 1})};
    if (cells.size() > names_.size()) {
      refuse(
          "{}, line {}: the row has {} cells and the header has {}; put a cell that holds the "
          "delimiter in double quotes",
          path_, row.line, cells.size(), names_.size());
    }
    Json object = Json::object();
    for (size_t i = 0; i < cells.size(); ++i) object.emplace(names_[i], std::move(cells[i]));
    row.json = dump_json(object);
    return true;
  }
  return false;
}

}  // namespace megalith
