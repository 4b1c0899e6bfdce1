// Rows of named fields, as people keep them: JSON Lines, a JSON list, CSV, TSV, Parquet or Arrow.
#pragma once

#include <memory>
#include <optional>

#include "io/csv.h"
#include "io/json.h"
#include "io/text_reader.h"

namespace megalith {

// One row, not yet parsed, so that threads can share that work.
struct RawRow {
  std::string json;  // An object. A table's cells are strings in it.
  int64_t line = 0;  // Where it starts. In Parquet and Arrow, its number from 1.

  // With null for Python's NaN and Infinity. The result may lie in `storage`.
  std::string_view strict_json(std::string& storage) const;
  std::string on_one_line() const;  // The same, with no line break.
};

class ColumnarReader;

// Streams one file or pipe.
class RowReader {
 public:
  using HeaderTest = megalith::HeaderTest;

  RowReader(const fs::path& path, HeaderTest is_header,
            ReaderVersion reading = ReaderVersion::kCurrent);
  RowReader(RowReader&&) = delete;
  ~RowReader();

  // Whether the rows have JSON's types: in JSON, Parquet or Arrow.
  bool is_json() const { return columnar_ || text_->is_json(); }
  bool is_columnar() const { return columnar_ != nullptr; }
  // Judged by the file's name, or by a header that passes the test, as in Excel's "Unicode text".
  // Call it before reading.
  bool is_table();

  // The names of a table's, Parquet's or Arrow's columns.
  const std::vector<std::string>& columns();
  // Before the first row: other columns than these need not be read.
  void keep_only(const std::vector<std::string>& names);

  // Returns false at the end. A file that is not is_json() is read as a table. Reading can continue
  // after a BadRow.
  bool read(RawRow& row);
  // Reads plain text instead of rows, as DocumentReader does. The file must not be columnar.
  bool read_text(std::string& text) { return text_->read_text(text); }

  std::string place(int64_t line) const;  // "line 12" or "row 12", for a message.
  int64_t file_position() const;

 private:
  TableReader& table();
  void check_names();

  std::string path_;
  HeaderTest is_header_;
  ReaderVersion reading_;
  std::unique_ptr<ColumnarReader> columnar_;  // Either this or `text_` is set.
  std::unique_ptr<DocumentReader> text_;
  std::unique_ptr<TableReader> table_;
  std::optional<bool> is_table_;
  std::vector<std::string> kept_;
  std::vector<std::string> keys_;  // "NAME": for each column of a table. Empty if it is left out.
};

// RowReader::is_table() of a regular file. A pipe is left unread, and only its name can tell.
bool looks_like_table(const fs::path& path, const HeaderTest& is_header);

}  // namespace megalith
