// The files next to a tokenizer in a model's folder.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/json.h"
#include "tokenizer/components/added_tokens.h"

namespace megalith {

using Files = std::map<std::string, std::string>;

// Reads a tokenizer's settings, special tokens and chat template from those files.
class SideFiles {
 public:
  // An empty path gives none.
  explicit SideFiles(const fs::path& folder);
  // With `files` in place of the tokenizer's. The model's config.json stays.
  SideFiles replaced(const Files& files) const;

  JsonObject settings() const;  // tokenizer_config.json, which is empty if there is none.

  // Those of tokenizer_config.json and added_tokens.json, in the order of their ids.
  std::vector<AddedToken> added_tokens() const;

  // The tokens that have a role, such as "eos_token" or "pad_token".
  std::set<std::string> special_tokens() const;

  // "bos_token" and the like, by name, as transformers shows them to a chat template.
  std::map<std::string, std::string> roles() const;

  // The class from which transformers rebuilds the tokenizer's rules, such as "LlamaTokenizer".
  // Empty where the model's type overrules it.
  std::string rebuilding_class() const;

  // The id of the "bos" or "eos" token, if tokenizer_config.json, special_tokens_map.json or
  // config.json gives one. They are asked in that order.
  using Lookup = std::function<std::optional<int32_t>(const std::string&)>;
  std::optional<int32_t> id_of(const std::string& role, const Lookup& lookup,
                               int64_t vocab_size) const;

  // The files to save. tokenizer_config.json gains those of `defaults` that it lacks.
  Files files(const Json& defaults) const;

 private:
  std::string named_class() const;
  JsonObject parsed(const std::string& name) const;

  fs::path folder_;
  Files files_;
  std::shared_ptr<Json> parsed_;  // By file name.
};

}  // namespace megalith
