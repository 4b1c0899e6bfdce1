#include "data/examples.h"
#include "formats/documents.h"
#include "formats/token_file.h"
#include "fuzz/targets.h"

namespace megalith::fuzz {

void token_files(std::string_view input) {
  const TokenFile file(folder_of(input, {"data.idx", "data.bin"}) / "data");
  file.documents();
  for (int64_t sequence = 0; sequence < file.sequences(); ++sequence) {
    MEGALITH_CHECK(file.length(sequence) >= 0 && file.length(sequence) <= std::ssize(input));
    std::vector<int32_t> ids(file.length(sequence));
    file.read(sequence, 0, ids, /*vocab_size=*/1 << 20);
  }
}

// A name changes how a file is read, so half of the inputs get none that tells.
void examples(std::string_view input) {
  static const auto bytes = open_tokenizer({.type = "bytes"});
  static const ExampleEncoder encoder(bytes.get(), {}, {});
  const std::string name = input.size() % 2      ? "rows"
                           : input.find('{') < 8 ? "rows.jsonl"
                                                 : "rows.csv";
  const DataConfig config{.paths = {folder_of(input, {name}) / name}, .split = "1,0,0"};
  if (const FirstLook look = look_at(config);
      choose_kind(config, look, /*prefers_examples=*/false) == DataKind::kExamples) {
    read_examples(config, encoder, bytes->vocab_size(), /*threads=*/1);
    return;
  }
  DocumentReader reader(config.paths[0], {"text"});
  std::vector<Field> fields;
  std::string text;
  while (reader.is_json() ? reader.read_object(fields) : reader.read_text(text)) text.clear();
}

}  // namespace megalith::fuzz
