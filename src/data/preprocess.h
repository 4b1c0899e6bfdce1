// From text to token files.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "formats/token_file.h"
#include "text/tokenizer.h"

namespace megalith {

struct PreprocessJob {
  std::vector<std::string> inputs;
  std::vector<std::string> json_keys = {"text"};
  bool append_eod = false;
  int threads = 1;
};

// Where a key's tokens go, as Megatron names it: PREFIX_KEY_document.
std::string output_prefix_for(const std::string& prefix, const std::string& key);

// Tokenises the inputs in order, into a writer for each key: finished, and not yet published.
// A JSON object is a document with a sequence for each string. A plain text file is one document,
// cut into enough sequences for --split. The thread count changes nothing but the speed.
std::deque<TokenFileWriter> preprocess(const PreprocessJob& job, const Tokenizer& tokenizer,
                                       const std::string& prefix);

}  // namespace megalith
