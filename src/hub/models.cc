#include "hub/models.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/safetensors.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "io/untrusted.h"

namespace megalith {
namespace {

// Fetched in this order, and the weights last. So a snapshot that has a tokenizer or weights has
// the settings too, however the download ended.
const std::string kSettings[] = {"config.json",
                                 "generation_config.json",
                                 "tokenizer_config.json",
                                 "special_tokens_map.json",
                                 "added_tokens.json",
                                 "chat_template.jinja",
                                 "chat_template.json",
                                 "adapter_config.json",
                                 "preprocessor_config.json",
                                 "processor_config.json",
                                 "video_preprocessor_config.json"};
const std::string kTokenizers[] = {"tokenizer.json", "tokenizer.model", "merges.txt", "vocab.json"};
// In the order of preference.
const std::string kWeights[] = {"model.safetensors",         "model.safetensors.index.json",
                                "pytorch_model.bin",         "pytorch_model.bin.index.json",
                                "adapter_model.safetensors", "adapter_model.bin"};

// "X is no file or folder here", with the path that the user may have meant.
std::string describe_missing(const fs::path& path) {
  std::string message = fmt::format("{} is no file or folder here", path.string());
  fs::path meant;
  for (const fs::path& part : path) {
    std::error_code error;
    if (fs::exists(meant / part, error)) {
      meant /= part;
      continue;
    }
    const auto near = closest(part.string(), names_in(meant.empty() ? "." : meant));
    if (!near) return message;
    meant /= *near;
  }
  return meant == path ? message : fmt::format("{} (did you mean {}?)", message, meant.string());
}

bool is_file_name(const fs::path& path) {
  const fs::path type = path.extension();
  return type == ".json" || type == ".model" || type == ".safetensors" || type == ".txt" ||
         type == ".pt" || type == ".bin";
}

// None unless it is an index.
std::set<std::string> shards_of(const fs::path& index) {
  if (index.extension() != ".json") return {};
  const std::string ending = index.stem().stem().extension();
  std::set<std::string> shards = shards_in_index(index);
  for (const std::string& shard : shards) {
    if (is_plain_name(shard) && shard.ends_with(ending)) continue;
    refuse(
        "{} names the shard \"{}\", which is no {} file beside it; use another copy of the model",
        index.string(), shard, ending);
  }
  return shards;
}

template <typename Has>
bool has_tokenizer(const Has& has) {
  return has("tokenizer.json") || has("tokenizer.model") ||
         (has("vocab.json") && has("merges.txt"));
}

template <typename Has>
const std::string* find_weights(const Has& has) {
  return std::ranges::find_if(kWeights, [&](const std::string& file) {
    return has(file) && file.starts_with("adapter") == has("adapter_config.json");
  });
}

bool is_complete(const fs::path& snapshot, HubFiles files) {
  const auto has = [&](const std::string& file) { return fs::exists(snapshot / file); };
  if (files == HubFiles::kTokenizer) return has_tokenizer(has);
  const bool adapter = has("adapter_config.json");
  if (files == HubFiles::kShape && !adapter) return has("config.json");
  const auto* weights = find_weights(has);
  return (adapter || has("config.json")) && weights != std::end(kWeights) &&
         std::ranges::all_of(shards_of(snapshot / *weights), has);
}

fs::path download(HubClient& hub, const HubClient::Listing& listing, const HubName& name,
                  const HubCache& cache, HubFiles files) {
  const auto has = [&](const std::string& file) { return listing.files.contains(file); };
  const auto fetch = [&](const std::string& file) { hub.fetch(cache, listing.commit, file); };
  if (files == HubFiles::kTokenizer && !has_tokenizer(has)) {
    refuse(
        "{} has no tokenizer.json, tokenizer.model or vocab.json; name the model that it was "
        "trained from",
        name.repository());
  }
  // An adapter's shape is read from its tensors.
  if (files == HubFiles::kShape && has("adapter_config.json")) files = HubFiles::kModel;
  const auto* weights = find_weights(has);
  if (files == HubFiles::kModel && weights == std::end(kWeights)) {
    refuse(
        "{} has no model.safetensors or pytorch_model.bin; name a revision that has "
        "(owner/model@revision), or load it in "
        "transformers and write it out with save_pretrained",
        name.repository());
  }

  for (const std::string& file : kSettings) {
    if (has(file)) fetch(file);
  }
  for (const std::string& file : kTokenizers) {
    if (has(file)) fetch(file);
  }
  fs::path snapshot = cache.snapshot(listing.commit);
  if (files == HubFiles::kModel) {
    fetch(*weights);
    for (const std::string& shard : shards_of(snapshot / *weights)) fetch(shard);
  }
  cache.remember_commit(listing.commit);  // Last, so that an older snapshot serves until then.
  return snapshot;
}

}  // namespace

fs::path locate_model(const std::string& name, HubFiles files) {
  std::error_code error;
  if (fs::exists(name, error)) return name;
  if (error) refuse("cannot read {}: {}; check the path", name, error.message());
  const std::string not_here = describe_missing(name);
  const auto hub_name = HubName::parse(name);
  if (!hub_name || is_file_name(name)) {
    refuse("{}; check the path, or give a Hugging Face name such as openai-community/gpt2",
           not_here);
  }

  const HubCache cache(*hub_name);
  const auto commit = cache.known_commit();
  const bool cached = commit && is_complete(cache.snapshot(*commit), files);
  if (hub_is_offline()) {
    if (cached) return cache.snapshot(*commit);
    refuse(
        "{}, and {} holds no whole copy of such a model; check the path, or unset "
        "HF_HUB_OFFLINE to download it",
        not_here, cache.root().string());
  }

  HubClient hub(*hub_name, not_here);
  try {
    return download(hub, hub.list(/*briefly=*/cached), *hub_name, cache, files);
  } catch (const Error& problem) {
    if (!cached) throw;
    warn_of("stale-copy", "using the cached copy of {}, which may be out of date: {}", name,
            problem.what());
    return cache.snapshot(*commit);
  }
}

}  // namespace megalith
