// From the data flags to examples, tokenised and in memory.
#pragma once

#include "data/example_encoder.h"

namespace megalith {

struct Example : LabelledIds {
  bool divisible = false;  // Plain text, which loses little by being cut in pieces.

  // The last token is only ever a label, so it takes no place in a row.
  int64_t places() const { return std::ssize(ids) - 1; }
  int64_t counted() const;
};

// What the first rows of the files show. Pipes and missing files show nothing.
struct FirstLook {
  bool seen = false;         // A file could be looked at.
  bool only_rows = true;     // None is plain text or a token file.
  bool lacks_text = false;   // A row cannot be a document.
  bool has_answers = false;  // A row has the fields of an example, perhaps beside its text.
  bool only_ids = true;      // No tokenizer is needed.
};

FirstLook look_at(const DataConfig& config);

// Rows of `text` can be either. They are examples with a flag that only examples have, or if
// `prefers_examples`.
DataKind choose_kind(const DataConfig& config, const FirstLook& look, bool prefers_examples);

// The flags that were given, and are for the other kind of data.
std::vector<std::string> unused_data_flags(const DataConfig& config);

struct ExampleFiles {
  std::array<std::vector<Example>, 3> splits;
  bool has_messages = false, has_text = false;
  std::string sample_prompt;  // Of the first example that has one.
};

// --split takes a range of each file's examples. Those with nothing to count are left out, with a
// warning. The thread count changes nothing but the speed.
ExampleFiles read_examples(const DataConfig& config, const ExampleEncoder& encoder,
                           int64_t vocab_size, int threads);

// "1,234 examples, 56,789 tokens, 40,000 counted", for the log.
std::string describe(std::span<const Example> examples);

// On one line, with [[ ]] around what counts. Long parts lose their middle.
std::string marked_text(const Example& example, const Tokenizer* tokenizer);

}  // namespace megalith
