#include "base/error.h"
#include "fuzz/targets.h"
#include "text/chat.h"

namespace megalith::fuzz {

void tokenizer(std::string_view input) {
  const fs::path folder = folder_of(input, {"tokenizer.json", "tokenizer_config.json", "vocab.json",
                                            "merges.txt", "tokenizer.model"});
  const auto opened = open_tokenizer({.model = folder});
  std::vector<int32_t> ids =
      opened->encode_prompt("The heron's 1234 <s>naïve</s>\n\t  川 \xff the");
  for (const int32_t id : ids) MEGALITH_CHECK(id >= 0 && id < opened->vocab_size());
  opened->decode(ids);
  opened->files();
}

void chat_template(std::string_view input) {
  static const auto bytes = open_tokenizer({.type = "bytes"});
  const auto format = ChatFormat::open(*bytes, folder_of(input, {"chat.jinja"}) / "chat.jinja");
  const ChatMessage turns[] = {{"system", "Be brief."}, {"user", " Où?\n"}, {"assistant", "Here."}};
  const MarkedTokens marked = format->encode(turns);
  MEGALITH_CHECK(marked.ids.size() == marked.is_answer.size());
  format->prompt(std::span(turns).first(2));
}

}  // namespace megalith::fuzz
