#include "text/sentencepiece.h"

#include <sentencepiece_processor.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/byte_level.h"
#include "text/pattern.h"

namespace megalith {
namespace {

constexpr std::string_view kSpaceMark = "▁";

class SentencePieceTokenizer final : public Tokenizer {
 public:
  SentencePieceTokenizer(const std::string& model, const std::string& origin, const SideFiles& side)
      : origin_(origin), space_mark_(Pattern::literal(kSpaceMark, origin)) {
    if (!processor_.LoadFromSerializedProto(model).ok()) {
      refuse(
          "{} is neither JSON nor a whole SentencePiece model; copy it again, or name the "
          "model's tokenizer.json (Llama 3's tokenizer.model is another format)",
          origin);
    }
    for (const AddedToken& token : side.added_tokens()) {
      if (find(token.content) == token.id) continue;
      refuse(
          "{} lacks the token \"{}\", which the files beside it add; name the model's "
          "tokenizer.json, which transformers' save_pretrained writes",
          origin, token.content);
    }
    const std::vector<std::string> probe = processor_.EncodeAsPieces("a");
    adds_space_ = !probe.empty() && probe[0].starts_with(kSpaceMark);

    const auto lookup = [this](const std::string& token) { return find(token); };
    auto begin = side.id_of("bos", lookup, vocab_size());
    if (!begin && processor_.bos_id() >= 0) begin = processor_.bos_id();
    end_of_document_ = side.id_of("eos", lookup, vocab_size());
    if (!end_of_document_) end_of_document_ = find("<|endoftext|>");
    if (!end_of_document_ && processor_.eos_id() >= 0) end_of_document_ = processor_.eos_id();
    if (side.settings().get("add_bos_token", true)) before_prompt_ = begin;
    if (side.settings().get("add_eos_token", false)) after_prompt_ = end_of_document_;

    Json defaults = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                     {"add_bos_token", before_prompt_.has_value()},
                     {"unk_token", processor_.IdToPiece(processor_.unk_id())}};
    if (begin) defaults["bos_token"] = processor_.IdToPiece(*begin);
    if (end_of_document_) defaults["eos_token"] = processor_.IdToPiece(*end_of_document_);
    files_ = side.files(defaults);
    files_["tokenizer.model"] = model;
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    std::vector<int> pieces;
    const auto status = processor_.Encode(text, &pieces);
    if (!status.ok()) fail("{} cannot encode \"{:.40}\": {}", origin_, text, status.ToString());
    ids.insert(ids.end(), pieces.begin(), pieces.end());
  }

  std::vector<int32_t> encode_prompt(std::string_view text) const override {
    std::vector<int32_t> ids;
    if (before_prompt_) ids.push_back(*before_prompt_);
    encode(text, ids);
    if (after_prompt_) ids.push_back(*after_prompt_);
    return ids;
  }

  // The library's own decoder turns the bytes of an unfinished character into U+FFFD.
  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) {
      if (id < 0 || id >= vocab_size()) continue;
      const std::string& piece = processor_.IdToPiece(id);
      if (const auto byte = fallback_byte(piece); byte && processor_.IsByte(id)) {
        text += static_cast<char>(*byte);
      } else {
        text += space_mark_.replace(piece, " ");
      }
    }
    return adds_space_ && text.starts_with(' ') ? text.substr(1) : text;
  }

  int64_t vocab_size() const override { return processor_.GetPieceSize(); }
  std::optional<int32_t> end_of_document() const override { return end_of_document_; }
  std::string describe() const override { return fmt::format("SentencePiece from {}", origin_); }
  Files files() const override { return files_; }

 private:
  std::optional<int32_t> find(const std::string& token) const {
    const int id = processor_.PieceToId(token);  // That of <unk> for any stranger.
    return processor_.IdToPiece(id) == token ? std::optional(id) : std::nullopt;
  }

  std::string origin_;
  sentencepiece::SentencePieceProcessor processor_;
  Pattern space_mark_;
  bool adds_space_ = false;  // At the start of a text.
  std::optional<int32_t> before_prompt_, after_prompt_, end_of_document_;
  Files files_;
};

}  // namespace

std::unique_ptr<Tokenizer> make_sentencepiece_tokenizer(const std::string& model,
                                                        const std::string& origin,
                                                        const SideFiles& side) {
  return std::make_unique<SentencePieceTokenizer>(model, origin, side);
}

}  // namespace megalith
