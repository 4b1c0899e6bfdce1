#include "checkpoint/peft/trainable_tokens.h"

#include <nlohmann/json.hpp>

#include "model/layers/lora.h"

namespace megalith {
namespace {

using Ids = std::vector<int32_t>;

// body(matrix, rows, ids), for the embedding and then the head, if they have trainable rows.
void for_each_matrix(const TrainableTokens& tokens, const ParamTable& table, Weights& weights,
                     const std::function<void(LazyTensor&, LazyTensor&, const Ids&)>& body) {
  for (const std::string ours : {"tokens", "head"}) {
    if (const Param rows = table.find(ours + std::string(kTrainableRows))) {
      body(weights[table.find(ours + ".weight").index], weights[rows.index],
           ours == "head" ? tokens.head : tokens.embedding);
    }
  }
}

Ids read_ids(const Json& list, const fs::path& path) {
  const auto is_id = [](const Json& id) { return id.is_number_unsigned() && id < (1 << 24); };
  if (!list.is_array() || !std::ranges::all_of(list, is_id) ||
      std::set<int32_t>(list.begin(), list.end()).size() != list.size()) {
    refuse("{}: trainable_token_indices has {:.60}; make that a list of token ids, each once",
           path.string(), dump_json(list));
  }
  return list.get<Ids>();
}

// A vocabulary that is larger than the base's must get each of its further rows from the adapter.
void grow_vocabulary(const AdapterConfig& adapter, ModelSpec& spec) {
  const TrainableTokens& tokens = spec.lora.tokens;
  const Ids& head = spec.tied_head ? tokens.embedding : tokens.head;
  const auto is_new = [&](int32_t id) { return id >= spec.vocab; };
  const int64_t added = std::ranges::count_if(tokens.embedding, is_new);
  const auto is_past = [&](int32_t id) { return id >= spec.vocab + added; };
  if (std::ranges::count_if(head, is_new) != added || std::ranges::any_of(head, is_past) ||
      std::ranges::any_of(tokens.embedding, is_past)) {
    not_loaded(
        "{}: trainable_token_indices goes past the {} tokens of {}; is that the adapter's base?",
        adapter.path.string(), spec.vocab, adapter.base);
  }
  spec.vocab += added;
}

}  // namespace

TokensByModule read_token_indices(const Json& value, const fs::path& path) {
  TokensByModule modules;
  if (!value.is_object()) return {{"", read_ids(value, path)}};
  for (const auto& [module, ids] : value.items()) modules[module] = read_ids(ids, path);
  return modules;
}

// A list is for the embedding, and so for a tied head too. transformers 5 calls every head lm_head.
Json token_indices_of(const ModelConfig& config) {
  const TrainableTokens& tokens = config.spec.lora.tokens;
  if (config.spec.tied_head) return tokens.embedding;
  Json modules = Json::object();
  const std::string embedding = vocabulary_module(config.in_adapters(), "tokens");
  if (!tokens.embedding.empty())
    modules[embedding.substr(embedding.rfind('.') + 1)] = tokens.embedding;
  if (!tokens.head.empty()) modules["lm_head"] = tokens.head;
  return modules;
}

void adopt_trainable_tokens(const AdapterConfig& adapter, ModelConfig& config) {
  ModelSpec& spec = config.spec;
  TrainableTokens& tokens = spec.lora.tokens;
  for (const auto& [module, ids] : adapter.tokens) {
    const auto names = [&, ending = "." + module](std::string_view ours) {
      return ("." + vocabulary_module(config.in_adapters(), ours)).ends_with(ending);
    };
    const bool of_head = module == "lm_head" || names("head");
    if (!of_head && !module.empty() && !names("tokens")) {
      not_loaded(
          "{}: trainable_token_indices names {:.60}, which is neither the embedding nor the head "
          "of {}; merge it with PEFT's merge_and_unload(), and load the result",
          adapter.path.string(), module, adapter.base);
    }
    (of_head ? tokens.head : tokens.embedding) = ids;
  }
  // As in PEFT, a tied head follows the embedding unless it has other tokens.
  spec.tied_head &= tokens.head.empty() || tokens.head == tokens.embedding;
  if (spec.tied_head) tokens.head.clear();
  grow_vocabulary(adapter, spec);
}

void start_trainable_tokens(const TrainableTokens& before, const TrainableTokens& now,
                            const ParamTable& table, Weights& weights) {
  const bool tied = !table.find("head.weight");
  for_each_matrix(now, table, weights,
                  [&](const LazyTensor& matrix, LazyTensor& rows, const Ids& ids) {
                    const bool of_head = &ids == &now.head;
                    const int64_t loaded = std::ssize(of_head ? before.head : before.embedding);
                    std::vector<LazyTensor> parts;
                    if (loaded > 0) parts.push_back(rows.rows({0, loaded}));
                    for (const int32_t id : std::span(ids).subspan(loaded)) {
                      const bool moved = (of_head || tied) && now.head_starts.contains(id);
                      std::vector<NamedTensor::Run> sources;
                      for (const int32_t source : moved ? now.head_starts.at(id) : Ids{id})
                        sources.push_back({source, 1});
                      parts.push_back(matrix.gather(sources).mean_rows(1));
                    }
                    rows = LazyTensor::stacked(parts);
                  });
}

void merge_trainable_tokens(const TrainableTokens& tokens, const ParamTable& table,
                            Weights& weights) {
  for_each_matrix(tokens, table, weights,
                  [](LazyTensor& matrix, const LazyTensor& rows, const Ids& ids) {
                    std::map<int64_t, int64_t> row_of;
                    for (int64_t row = 0; row < std::ssize(ids); ++row) row_of[ids[row]] = row;
                    std::vector<LazyTensor> parts;
                    int64_t next = 0;
                    for (const auto& [id, row] : row_of) {
                      parts.push_back(matrix.rows({std::exchange(next, id + 1), id}));
                      parts.push_back(rows.rows({row, row + 1}));
                    }
                    parts.push_back(matrix.rows({next, matrix.shape().rows()}));
                    matrix = LazyTensor::stacked(parts);
                  });
}

}  // namespace megalith
