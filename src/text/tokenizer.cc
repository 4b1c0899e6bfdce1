#include "text/tokenizer.h"

#include "base/error.h"
#include "text/bytes.h"

namespace megalith {

std::unique_ptr<Tokenizer> open_tokenizer(const TokenizerConfig& config,
                                          const fs::path& model_folder) {
  auto bytes = make_bytes_tokenizer();
  if (config.type == "bytes") return bytes;
  if ((config.type + config.model + config.vocab_file + config.merge_file).empty()) {
    const fs::path saved = model_folder / "tokenizer.json";
    if (model_folder.empty() || !fs::exists(saved)) return nullptr;
    if (read_file(saved) == bytes->files().at("tokenizer.json")) return bytes;
  }
  refuse("this build reads no tokenizer files; use --tokenizer-type bytes");
}

}  // namespace megalith
