// Rows of named fields, as people keep them: JSON Lines, a JSON list, CSV or TSV.
#pragma once

#include <functional>

#include "formats/documents.h"
#include "formats/json.h"

namespace megalith {

// One row, not yet parsed, so that threads can share that work.
struct RawRow {
  std::string json;  // An object. A table's cells are strings in it.
  int64_t line = 0;  // Where it starts.

  // Python's NaN and Infinity become null. A refusal does not name the file or the line.
  Json parse() const;
};

// Streams one file. What is not JSON is taken for a table.
class RowReader {
 public:
  // Says whether these can be the names of the columns. That finds a header below a title, and
  // tells the delimiter from the punctuation in the cells.
  using HeaderTest = std::function<bool(const std::vector<std::string>&)>;

  RowReader(const fs::path& path, HeaderTest is_header);

  bool is_json() const { return file_.is_json(); }
  bool read(RawRow& row);  // False at the end.
  int64_t file_position() const { return file_.file_position(); }

 private:
  using Cells = std::vector<std::string>;
  struct Place {
    size_t at = 0;  // In the buffer.
    int64_t line = 1;
  };

  bool has(size_t index);
  bool read_cells(Cells& cells);
  bool read_quoted(std::string& cell);
  bool read_names();
  void find_header();

  std::string path_;
  HeaderTest is_header_;
  DocumentReader file_;
  std::string buffer_;
  Place place_;
  char delimiter_ = 0;      // 0 until the header is found.
  bool spaced_ = false;     // Whether a space follows each delimiter.
  bool bad_quote_ = false;  // In the last cells that were read.
  Cells names_;
};

}  // namespace megalith
