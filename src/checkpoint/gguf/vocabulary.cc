#include "checkpoint/gguf/vocabulary.h"

#include <nlohmann/json.hpp>
#include <protozero/pbf_reader.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "tokenizer/components/byte_level.h"
#include "tokenizer/components/component.h"

namespace megalith {
namespace {

// SentencePiece numbers its types in the same way.
enum PieceType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

struct Pieces {
  std::vector<std::string> texts;
  std::vector<float> scores;
  std::vector<int32_t> types;
};

[[noreturn]] void refuse_tokenizer(std::string_view what) {
  refuse(
      "llama.cpp has no tokenizer that {}, so it would misread text; run this model with `megalith "
      "serve`",
      what);
}

// llama.cpp's name for a way of splitting text into words. `steps` has a line for each step.
std::string pre_tokenizer_name(const std::string& steps, bool ignores_merges) {
  const std::string suffixes = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)"
                             "\n";
  const std::string signs = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  const std::string letters = suffixes + "|" + lead + R"(\p{L}+|\p{N})";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                    lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const auto cased = [&](const std::string& end, const std::string& digits) {
    return lead + upper + "*" + lower + "+" + end + "|" + lead + upper + "+" + lower + "*" + end +
           R"(|\p{N})" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces;
  };
  const std::map<std::string, std::string> names = {
      {"", "gpt-2"},  // Plain bytes, which have no merges.
      {"ByteLevel\n", "gpt-2"},
      {"Digits\nByteLevel\n", "smollm"},
      {letters + "{1,3}" + signs, ignores_merges ? "llama-bpe" : "dbrx"},
      {letters + signs, "qwen2"},
      {suffixes + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces,
       "qwen35"},
      {cased("", ""), "tekken"},
      {cased(suffixes + "?", "{1,3}"), "gpt-4o"}};
  const auto found = names.find(steps);
  if (found == names.end()) refuse_tokenizer("splits words as this one does");
  if (!steps.empty() &&
      ignores_merges != (found->second == "llama-bpe" || found->second == "tekken")) {
    warn_of("odd-tokenizer",
            "llama.cpp takes \"ignore_merges\" to be {} here, so it may split a word that the "
            "merges do not reach differently",
            !ignores_merges);
  }
  return found->second;
}

class GgufVocabulary {
 public:
  GgufVocabulary(const Tokenizer& tokenizer, const ModelConfig& config, GgufHeader& header)
      : tokenizer_(tokenizer), config_(config), header_(header) {}

  void write(const Files& files) {
    const int64_t size = config_.spec.vocab;
    for (int64_t id = 0; id < size; ++id) pieces_.texts.push_back(fmt::format("[PAD{}]", id));
    pieces_.scores.resize(size, -1e9F);
    pieces_.types.resize(size, kUnused);
    if (files.contains("tokenizer.json")) {
      const Json file = parse_json(files.at("tokenizer.json"), "tokenizer.json");
      read_json_model({file, "tokenizer.json"});
    } else {
      read_sentencepiece(files.at("tokenizer.model"));
    }
    check_normalizer();
    mark_added_tokens();
    set("model", kind_);
    header_.set_list("tokenizer.ggml.tokens", pieces_.texts);
    header_.set_list("tokenizer.ggml.token_type", pieces_.types);
    if (kind_ != "gpt2") header_.set_list("tokenizer.ggml.scores", pieces_.scores);
    set("add_space_prefix", kind_ == "llama" && adds_space());
    set("clean_spaces", false);
  }

 private:
  template <typename T>
  void set(const std::string& key, const T& value) {
    header_.set("tokenizer.ggml." + key, value);
  }

  // Tokens past the embedding can never occur.
  void put(int64_t id, std::string text, PieceType type, float score = -1e9F) {
    if (id >= std::ssize(pieces_.texts)) return;
    pieces_.texts[id] = std::move(text);
    pieces_.types[id] = type;
    pieces_.scores[id] = score;
  }

  std::vector<int32_t> ids_of(std::string_view text) const {
    std::vector<int32_t> ids;
    tokenizer_.encode(text, ids);
    return ids;
  }

  bool adds_space() const { return pieces_.texts.at(ids_of("a").at(0)).starts_with("▁"); }

  void read_sentencepiece(const std::string& model) {
    constexpr int kPieces = 1, kTrainer = 2, kText = 1, kScore = 2, kType = 3, kBpe = 2;
    kind_ = "llama";
    bool is_bpe = false;
    int64_t id = 0;
    for (protozero::pbf_reader file(model); file.next();) {
      if (file.tag() == kTrainer) {
        protozero::pbf_reader trainer = file.get_message();
        is_bpe = trainer.next(kType) && trainer.get_enum() == kBpe;
      } else if (file.tag() == kPieces) {
        const protozero::data_view view = file.get_view();
        protozero::pbf_reader text(view), score(view), type(view);
        put(id++, text.next(kText) ? text.get_string() : "",
            type.next(kType) ? PieceType(type.get_enum()) : kNormal,
            score.next(kScore) ? score.get_float() : 0);
      } else {
        file.skip();
      }
    }
    if (!is_bpe) refuse_tokenizer("is a unigram model");
  }

  void read_json_model(const JsonObject& file) {
    const JsonObject model = file.object("model");
    const Json& ids = model.at("vocab");
    const bool falls_back = model.get("byte_fallback", false);
    for (const auto& [text, id] : ids.items())
      put(id, text, falls_back && fallback_byte(text) ? kByte : kNormal);
    if (const auto unknown = tokenizer_.find(model.get<std::string>("unk_token", "")))
      put(*unknown, model.get<std::string>("unk_token"), kUnknown);
    Values merges;
    for (const Json& merge : model.array("merges")) {
      const Values pair =
          merge.is_string() ? split(merge.get<std::string>(), ' ') : merge.get<Values>();
      merges.push_back(join(pair, " "));
      // llama.cpp's SentencePiece first makes the token with the highest score.
      const auto id = ids.value(join(pair, ""), INT64_MAX);
      if (id < std::ssize(pieces_.scores))
        pieces_.scores[id] = std::max(pieces_.scores[id], -float(merges.size()));
    }

    std::string steps;
    bool is_byte_level = false;
    for (const JsonObject& step : steps_of(file, "pre_tokenizer", "pretokenizers")) {
      const auto type = step.get<std::string>("type");
      is_byte_level |= type == "ByteLevel";
      if (type == "ByteLevel" && step.get("add_prefix_space", true))
        refuse_tokenizer("adds a space to bytes");
      if (type == "ByteLevel" && !step.get("use_regex", true)) continue;
      if (type == "Metaspace" && !step.get("split", true)) continue;
      const bool keeps_matches =
          type == "Split" &&
          step.get<std::string>("behavior") == (step.get("invert", false) ? "Removed" : "Isolated");
      steps += keeps_matches ? step.object("pattern").get<std::string>("Regex", "?")
               : type == "Digits" && !step.get("individual_digits", false) ? "?"
                                                                           : type;
      steps += "\n";
    }
    if (is_byte_level) {
      kind_ = "gpt2";
      if (steps.empty() && !merges.empty()) refuse_tokenizer("merges across words");
      set("pre", pre_tokenizer_name(steps, model.get("ignore_merges", false)));
    } else {
      // Gemma splits at spaces, of which its normalizer has left none.
      if (!falls_back || (!steps.empty() && steps != "Split\n"))
        refuse_tokenizer("works as this one does");
      // Its tokenizer for Gemma 4 follows the merges exactly, but never across a line break.
      const auto crosses_lines = [](const std::string& text) {
        return contains(text, "\n") && text.find_first_not_of('\n') != text.npos;
      };
      const bool is_gemma4 = config_.family == "gemma4_text" && !adds_space() &&
                             std::ranges::none_of(pieces_.texts, crosses_lines);
      kind_ = is_gemma4 ? "gemma4" : "llama";
    }
    if (kind_ != "llama") header_.set_list("tokenizer.ggml.merges", merges);
  }

  // Only newer versions of llama.cpp apply NFC, but nearly all text is in that form already.
  void check_normalizer() {
    const std::string probe = "Aé  ﬁ²\tｘ\r\n日 b ";
    if (tokenizer_.decode(ids_of(probe)) != probe)
      refuse_tokenizer("changes text as this one does");
    if (ids_of("e\u0301") == ids_of("é")) set("normalizer.nfc", true);
  }

  // llama.cpp prints no control token, and its clients must see the marks of thoughts and calls.
  void mark_added_tokens() {
    for (int32_t id = 0; id < std::min(tokenizer_.vocab_size(), std::ssize(pieces_.texts)); ++id) {
      if (!tokenizer_.is_added(id) || pieces_.types[id] == kUnknown) continue;
      std::string text = pieces_.types[id] == kUnused || !tokenizer_.is_special(id)
                             ? spelling(id)
                             : pieces_.texts[id];
      const bool is_shown =
          !tokenizer_.is_special(id) || text == "<|\"|>" ||
          std::ranges::any_of(std::array{"think>", "tool_call>", "tool_call|>", "channel"},
                              [&](const char* mark) { return contains(text, mark); });
      put(id, std::move(text), is_shown ? kUserDefined : kControl);
    }
  }

  // After a word, since a tokenizer may drop the space that starts a text.
  std::string spelling(int32_t id) const {
    std::vector<int32_t> ids = ids_of("a");
    ids.push_back(id);
    return tokenizer_.decode(ids).substr(1);
  }

  const Tokenizer& tokenizer_;
  const ModelConfig& config_;
  GgufHeader& header_;
  std::string kind_;
  Pieces pieces_;
};

}  // namespace

std::vector<int32_t> all_end_tokens(const Tokenizer& tokenizer,
                                    const std::optional<ChatFormat>& chat,
                                    const ModelConfig& config) {
  std::vector<int32_t> ends = chat ? chat->stop_ids() : std::vector<int32_t>(),
                       all = config.end_tokens;
  if (const auto end = tokenizer.end_of_document()) all.insert(all.begin(), *end);
  for (const int32_t id : all) {
    if (std::ranges::count(ends, id) == 0) ends.push_back(id);
  }
  return ends;
}

void write_gguf_vocabulary(const Tokenizer& tokenizer, const std::optional<ChatFormat>& chat,
                           const ModelConfig& config, GgufHeader& header) {
  const Files files = tokenizer.files();
  GgufVocabulary(tokenizer, config, header).write(files);

  const auto set_id = [&](const std::string& role, int32_t id) {
    header.set(fmt::format("tokenizer.ggml.{}_token_id", role), uint32_t(id));
  };
  const PromptMarks& marks = tokenizer.prompt_marks();
  if (marks.before.size() > 1 || marks.after.size() > 1)
    refuse_tokenizer("adds several tokens to a text");
  header.set("tokenizer.ggml.add_bos_token", !marks.before.empty());
  header.set("tokenizer.ggml.add_eos_token", !marks.after.empty());
  // Without these two keys, it takes a token by its number.
  std::map<std::string, std::string> roles = SideFiles({}).replaced(files).roles();
  std::vector<int32_t> ends = all_end_tokens(tokenizer, chat, config);
  if (ends.empty())
    refuse("the tokenizer has no end token, which llama.cpp needs; set its \"eos_token\"");
  set_id("bos", marks.before.empty() ? tokenizer.find(roles["bos_token"]).value_or(ends[0])
                                     : marks.before[0]);
  // A template may write the tokenizer's own EOS, so that one keeps its role.
  const int32_t eos = tokenizer.end_of_document().value_or(ends[0]);
  set_id("eos", eos);
  std::erase(ends, eos);
  for (size_t i = 0; i < std::min<size_t>(2, ends.size()); ++i)
    set_id(i == 0 ? "eot" : "eom", ends[i]);
  if (const auto pad = tokenizer.find(roles["pad_token"])) set_id("padding", *pad);

  if (const std::optional<ChatSource> source = own_chat_source(files)) {
    header.set("tokenizer.chat_template", source->text);
    if (!source->for_tools.empty())
      header.set("tokenizer.chat_template.tool_use", source->for_tools);
  }
}

}  // namespace megalith
