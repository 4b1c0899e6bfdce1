// Training text as people keep it: plain text, or JSON objects with the text under a key.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/text_stream.h"

namespace megalith {

// What one key of a JSON object holds: a string, or a list of strings.
using Field = std::vector<std::string>;

// What a file's name says, apart from its compression.
bool is_table_name(const fs::path& path);  // CSV or TSV.
bool is_plain_text_name(const fs::path& path);

// Streams one file. It is JSON if its name or its first characters say so, and then the objects
// may lie one to a line, be spread over lines, or be the items of one list.
class DocumentReader {
 public:
  DocumentReader(const fs::path& path, std::vector<std::string> keys);
  // For a caller that finds the fields itself. A table is plain text to it.
  explicit DocumentReader(const fs::path& path);
  ~DocumentReader();

  bool is_json() const { return json_; }

  // JSON: the next object's fields, one for each key. False at the end.
  bool read_object(std::vector<Field>& fields);
  // JSON: the next object as it is written, and the line that it starts on. False at the end.
  bool read_unparsed(std::string& object, int64_t& line);
  // Plain text: appends whole characters, with "\n" for every kind of line end. False at the end.
  bool read_text(std::string& text);

  int64_t file_position() const { return stream_.file_position(); }

 private:
  struct Parser;

  bool has(size_t count);
  void consume(size_t count);
  bool looks_like_json();
  bool skip_to_object();
  size_t object_length();

  std::string path_;
  std::vector<std::string> keys_;
  TextStream stream_;
  std::unique_ptr<Parser> parser_;
  std::string buffer_;
  size_t at_ = 0;     // What lies before this in the buffer is consumed.
  int64_t line_ = 1;  // The line of `at_`.
  bool json_ = false, in_list_ = false;
};

}  // namespace megalith
