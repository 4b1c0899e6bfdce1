#include "text/cutter.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace megalith {

std::optional<Cutter> Cutter::as_transformers_rebuilds(const SideFiles& side, bool byte_level) {
  const JsonObject settings = side.settings();
  Json file;
  if (side.rebuilding_class() == "GPT2Tokenizer" && byte_level) {
    file["pre_tokenizer"] = {{"type", "ByteLevel"},
                             {"add_prefix_space", settings.get("add_prefix_space", false)}};
  } else if (side.rebuilding_class() == "LlamaTokenizer" && !byte_level) {
    file["pre_tokenizer"] = {
        {"type", "Metaspace"},
        {"replacement", "▁"},
        {"split", false},
        {"add_prefix_space", settings.get("add_prefix_space", true)},
        {"prepend_scheme", settings.get("legacy", false) ? "always" : "first"}};
  } else {
    return std::nullopt;
  }
  return Cutter({file, settings.origin()});
}

std::string Cutter::add(const AddedToken& token) {
  std::string storage;
  const std::string_view spelling =
      token.normalized ? normalizer_.apply(token.content, storage) : token.content;
  (token.normalized ? normalized_tokens_ : raw_tokens_).add(spelling, token);
  return std::string(spelling);
}

void Cutter::encode(std::string_view text, std::span<const TextRange> plain, const Bpe& model,
                    std::vector<int32_t>& ids, std::vector<FoundMark>* marks) const {
  const PieceSink words = pre_tokenizer_.feeding([&](Piece word) { model.encode(word.text, ids); });
  std::string storage;
  const auto between = [&](Piece raw) {
    // `plain` as places in the normalized piece: worked out only if a special token turns up there.
    std::optional<std::vector<TextRange>> moved;
    const auto stays_text = [&](const AddedToken& token, TextRange at) {
      if (!moved) {
        const size_t base = raw.text.data() - text.data(), end = base + raw.text.size();
        const auto move = [&](size_t offset) {
          std::string scratch;
          return normalizer_.apply(raw.text.substr(0, std::max(offset, base) - base), scratch)
              .size();
        };
        moved.emplace();
        for (const TextRange range : plain) {
          if (range.end > base && range.begin < end)
            moved->push_back({move(range.begin), move(range.end)});
        }
      }
      // The normalizer may have put a space before the token, and that can be a message's.
      return touches(*moved, {at.end - std::min(at.end - at.begin, token.content.size()), at.end});
    };
    const Piece piece{normalizer_.apply(raw.text, storage), raw.starts_text};
    normalized_tokens_.split(piece, ids, words, std::ref(stays_text));
  };
  const auto stays_text = [&](const AddedToken&, TextRange at) { return touches(plain, at); };
  raw_tokens_.split({text, /*starts_text=*/true}, ids, std::ref(between), stays_text, marks);
}

}  // namespace megalith
