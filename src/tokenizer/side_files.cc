#include "tokenizer/side_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/symlinks.h"
#include "io/whole_file.h"
#include "tokenizer/vocabulary.h"

namespace megalith {
namespace {

const std::string kSettings = "tokenizer_config.json";
const std::string kRoles = "special_tokens_map.json";
const std::string kAdded = "added_tokens.json";
const std::string kModel = "config.json";
const std::string kCopied[] = {kRoles, kAdded, "chat_template.jinja", "chat_template.json"};

// A token is written as its text, or as an object that holds it.
std::optional<std::string> token_at(const JsonObject& file, const std::string& key) {
  if (!file.has(key) || !file.at(key).is_object()) return file.find<std::string>(key);
  return file.object(key).get<std::string>("content");
}

}  // namespace

SideFiles::SideFiles(const fs::path& folder) : folder_(folder), parsed_(std::make_shared<Json>()) {
  const auto text_of = [&](const std::string& name) -> std::optional<std::string> {
    if (folder.empty() || !file_is_present(folder / name)) return std::nullopt;
    return read_text(without_link_out(folder / name), kLargestTokenizerFile);
  };
  for (const std::string& name : {kSettings, kRoles, kAdded, kModel}) {
    (*parsed_)[name] = parse_json(text_of(name).value_or("{}"), folder / name);
  }
  for (const std::string& name : kCopied) {
    if (auto text = text_of(name)) files_[name] = std::move(*text);
  }
}

SideFiles SideFiles::replaced(const Files& files) const {
  SideFiles other({});
  other.folder_ = folder_;
  (*other.parsed_)[kModel] = parsed_->at(kModel);
  for (const std::string& name : {kSettings, kRoles, kAdded}) {
    if (files.contains(name)) (*other.parsed_)[name] = parse_json(files.at(name), name);
  }
  for (const std::string& name : kCopied) {
    if (files.contains(name)) other.files_[name] = files.at(name);
  }
  return other;
}

JsonObject SideFiles::parsed(const std::string& name) const {
  return {parsed_->at(name), folder_ / name};
}

JsonObject SideFiles::settings() const { return parsed(kSettings); }

std::vector<AddedToken> SideFiles::added_tokens() const {
  std::vector<AddedToken> tokens;
  if (settings().has("added_tokens_decoder")) {
    const JsonObject by_id = settings().object("added_tokens_decoder");
    for (const auto& entry : by_id.json().items()) {
      const auto id = parse_integer(entry.key());
      if (!id) refuse("{} has the key \"{:.80}\"; it must be an id", by_id.origin(), entry.key());
      tokens.push_back(read_added_token(by_id.object(entry.key()), *id));
    }
  } else {
    const std::set<std::string> specials = special_tokens();
    const JsonObject by_text = parsed(kAdded);
    for (const auto& entry : by_text.json().items()) {
      const bool special = specials.contains(entry.key());
      tokens.push_back({.content = entry.key(),
                        .id = by_text.get<int64_t>(entry.key()),
                        .special = special,
                        .normalized = !special});
    }
  }
  std::ranges::sort(tokens, {}, &AddedToken::id);
  return tokens;
}

std::set<std::string> SideFiles::special_tokens() const {
  std::set<std::string> tokens;
  for (const JsonObject& file : {settings(), parsed(kRoles)}) {
    for (const std::string role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
      if (const auto token = token_at(file, role + "_token")) tokens.insert(*token);
    }
    for (const std::string key : {"additional_special_tokens", "extra_special_tokens"}) {
      if (!file.has(key)) continue;
      for (const Json& token : file.at(key)) {
        tokens.insert(token.is_string()
                          ? token.get<std::string>()
                          : JsonObject(token, file.origin()).get<std::string>("content"));
      }
    }
  }
  return tokens;
}

std::map<std::string, std::string> SideFiles::roles() const {
  std::map<std::string, std::string> roles;
  if (const std::string kind = rebuilding_class(); kind == "LlamaTokenizer") {
    roles = {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  } else if (kind == "GPT2Tokenizer") {
    roles["bos_token"] = roles["eos_token"] = roles["unk_token"] = "<|endoftext|>";
  }
  for (const JsonObject& file : {settings(), parsed(kRoles)}) {
    for (const auto& [key, value] : file.json().items()) {
      if (!key.ends_with("_token")) continue;
      if (value.is_null()) roles.erase(key);
      if (value.is_string() || value.is_object()) roles[key] = *token_at(file, key);
    }
    if (file.has("added_tokens_decoder")) break;  // Settings of this age make the map obsolete.
  }
  return roles;
}

std::string SideFiles::named_class() const {
  const Json kind = settings().json().value("tokenizer_class", Json());
  const std::string name = kind.is_string() ? kind.get<std::string>() : "";
  return name.substr(0, name.rfind("Fast"));
}

std::string SideFiles::rebuilding_class() const {
  const Json type = parsed(kModel).json().value("model_type", Json());
  for (const char* overrules :
       {"granite", "granitemoe", "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3",
        "phi3", "qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"}) {
    if (type == overrules) return {};
  }
  return named_class();
}

std::optional<int32_t> SideFiles::id_of(const std::string& role, const Lookup& lookup,
                                        int64_t vocab_size) const {
  for (const JsonObject& file : {settings(), parsed(kRoles)}) {
    const auto token = token_at(file, role + "_token");
    if (!token || token->empty()) continue;
    if (const auto id = lookup(*token)) return id;
    refuse("{}: \"{}_token\" is \"{:.80}\", which the tokenizer lacks; name one of its tokens",
           file.origin(), role, *token);
  }
  const JsonObject model = parsed(kModel);
  const std::string key = role + "_token_id";
  if (!model.has(key)) return std::nullopt;
  // Of several EOS ids, the first ends a document and the others end chat turns.
  const Json& ids = model.at(key);
  const Json& id = ids.is_array() && !ids.empty() ? ids[0] : ids;
  if (is_id_below(id, vocab_size)) return id.get<int32_t>();
  warn_of("no-effect", "{}: \"{}\" is {:.60}, which is no id of the tokenizer, and has no effect",
          model.origin(), key, dump_json(ids));
  return std::nullopt;
}

Files SideFiles::files(const Json& defaults) const {
  Json merged = settings().json();
  for (const auto& [key, value] : defaults.items()) {
    if (!settings().has(key)) merged[key] = value;
  }
  // An adapter's folder has no config.json, which would leave an overruled class in force there.
  const bool has_rules = named_class() == "LlamaTokenizer" || named_class() == "GPT2Tokenizer";
  if (has_rules && rebuilding_class().empty() && fs::exists(folder_ / "tokenizer.json"))
    merged["tokenizer_class"] = "PreTrainedTokenizerFast";
  Files files = files_;
  files[kSettings] = dump_json(merged, 2) + "\n";
  return files;
}

}  // namespace megalith
