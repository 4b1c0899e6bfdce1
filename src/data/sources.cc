#include "data/sources.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "data/data_path.h"
#include "data/order/blend.h"
#include "io/digest.h"

namespace megalith {
namespace {

using Words = std::vector<std::string>;

constexpr int64_t kMockEpoch = 1024;  // Mock data has no end, and evaluation needs one.

}  // namespace

std::array<const Words*, 3> per_split_paths(const DataConfig& config) {
  return {&config.train_paths, &config.valid_paths, &config.test_paths};
}

void check_data_flags(const DataConfig& config) {
  Words given;
  if (config.mock) given.emplace_back("--mock-data");
  if (!config.paths.empty()) given.emplace_back("--data-path");
  for (size_t k = 0; k < 3; ++k) {
    if (per_split_paths(config)[k]->empty()) continue;
    if (given.empty() && !config.split.empty()) {
      refuse("--split divides --data-path, and {} takes its files whole; drop --split",
             kSplitFlags[k]);
    }
    given.emplace_back(kSplitFlags[k]);
    break;
  }
  if (given.empty()) {
    refuse(
        "no data was named; give --data-path (text, rows or tokenised data), "
        "--train-data-path or --mock-data");
  }
  if (given.size() > 1) refuse("{} and {} both name the data; keep one", given[0], given[1]);
  if (!config.held_out_paths.empty() && config.paths.empty())
    refuse("--held-out-data-path goes with --data-path; use --valid-data-path here");
}

std::array<double, 3> parse_split(const std::string& text) {
  std::string spaced = text;
  std::ranges::replace_if(
      spaced, [](char c) { return c == ',' || c == '/' || c == '\'' || c == '"'; }, ' ');
  const Words words = words_of(spaced);
  std::array<double, 3> weights{};
  for (size_t k = 0; k < std::min(words.size(), weights.size()); ++k) {
    weights[k] = parse_real(words[k]).value_or(-1);
  }
  const double sum = weights[0] + weights[1] + weights[2];
  if (words.size() > 3 || std::ranges::min(weights) < 0 || sum == 0 || std::isinf(sum)) {
    refuse(
        "--split {} is not up to three weights, for training, validation and test, with one "
        "above 0; write it like 98,2,0",
        text);
  }
  return weights;
}

std::string_view split_to_locate(const std::array<double, 3>& weights) {
  return weights[0] > 0 ? "train" : weights[1] > 0 ? "validation" : "test";
}

Words path_words(const Words& given) {
  const auto exists = [](const std::string& path) {
    std::error_code too_long;
    return fs::exists(path, too_long);
  };
  const bool is_quoted_list = given.size() == 1 && parse_real(split(given[0], ' ')[0]) &&
                              !exists(given[0]) && !exists(given[0] + ".idx");
  return is_quoted_list ? words_of(given[0]) : given;
}

PathList parse_paths(const std::string& flag, const Words& given) {
  const Words words = path_words(given);
  const auto is_number = [](const std::string& word) { return parse_real(word).has_value(); };
  if (words.size() == 1 || std::ranges::none_of(words, is_number)) return {words};

  PathList list;
  for (size_t i = 0; i < words.size(); i += 2) {
    const double weight = parse_real(words[i]).value_or(-1);
    if (weight < 0 || i + 1 == words.size()) {
      refuse(
          "{} goes wrong at '{}': put a weight of 0 or more before every path, as in "
          "`0.7 A 0.3 B`, or before none",
          flag, words[i]);
    }
    list.weights.push_back(weight);
    list.paths.push_back(words[i + 1]);
  }
  const double sum = std::accumulate(list.weights.begin(), list.weights.end(), 0.0);
  if (sum == 0 || std::isinf(sum)) {
    refuse("the weights of {} sum to {}; use weights such as 0.7 and 0.3", flag, sum);
  }
  return list;
}

Words all_data_paths(const DataConfig& config) {
  Words paths = parse_paths("--data-path", config.paths).paths;
  for (size_t k = 0; k < 3; ++k) {
    const Words more = parse_paths(kSplitFlags[k], *per_split_paths(config)[k]).paths;
    paths.insert(paths.end(), more.begin(), more.end());
  }
  std::ranges::copy(parse_paths("--held-out-data-path", config.held_out_paths).paths,
                    std::back_inserter(paths));
  return paths;
}

namespace {

// What one split draws on.
struct Source {
  std::vector<Slice> slices;
  std::vector<double> weights;  // Empty, or one for each slice.
  std::string why_empty;

  std::vector<Slice> with_a_share() const {
    std::vector<Slice> kept;
    for (size_t i = 0; const double share : normalised(weights)) {
      if (share > 0) kept.push_back(slices[i]);
      ++i;
    }
    return weights.empty() ? slices : kept;
  }
};

}  // namespace

struct Corpus::Parts {
  DataContext context;
  bool mock = false;
  std::array<Source, 3> sources;

  // Adds each path's share of split k.
  void add(size_t k, const PathList& list, std::span<const SplitTokenFile> files) {
    Source& source = sources[k];
    Words left_out;
    for (size_t i = 0; i < list.paths.size(); ++i) {
      const auto& [file, bounds, tokens] = files[i];
      Slice slice{file, bounds[k], bounds[k + 1], tokens[k], list.paths[i]};
      if (slice.tokens < 2) {  // Nothing to predict.
        left_out.push_back(fmt::format("{} gives it {} of {} sequences, with {} tokens",
                                       file->name(), slice.end - slice.begin, file->sequences(),
                                       slice.tokens));
        continue;
      }
      source.slices.push_back(std::move(slice));
      if (!list.weights.empty()) source.weights.push_back(list.weights[i]);
    }
    if (left_out.empty()) return;
    source.why_empty = fmt::format("{:.300}", join(left_out, "; "));
    if (std::ranges::count(source.weights, 0.0) == std::ssize(source.slices)) source.slices.clear();
    if (!source.slices.empty()) {
      warn_of("data-left-out", "the {} blend goes without files that are too small: {}",
              kSplitNames[k], source.why_empty);
    }
  }

  const Source& with_data(Split split) const {
    const Source& source = sources[size_t(split)];
    if (!source.slices.empty()) return source;
    refuse("there is no {} data{}; give it a larger share of --split, more data, or {}",
           kSplitNames[size_t(split)],
           source.why_empty.empty() ? "" : " (" + source.why_empty + ")",
           kSplitFlags[size_t(split)]);
  }
};

void settle_document_rules(DocumentRules& rules, const Tokenizer* tokenizer,
                           std::span<const int32_t> models_end_tokens, bool learned_positions) {
  if (rules.reset_positions && !learned_positions) {
    info("no effect here: --reset-position-ids (without learned positions)");
    rules.reset_positions = false;
  }
  if (!rules.any() || rules.end_token) return;
  if (tokenizer) rules.end_token = tokenizer->end_of_document();
  if (!rules.end_token && !models_end_tokens.empty()) rules.end_token = models_end_tokens[0];
  if (!rules.end_token) {
    refuse(
        "--reset-position-ids, --reset-attention-mask and --eod-mask-loss must know the token that "
        "ends a document; name the tokenizer, or add --eod-id");
  }
}

bool needs_tokenizer(const DataConfig& config) {
  return std::ranges::any_of(all_data_paths(config),
                             [&](const std::string& path) { return is_text_path(path, config); });
}

Corpus::Corpus(const DataConfig& config, const DataContext& context, DataCache* cache)
    : parts_(new Parts{.context = context, .mock = config.mock}) {
  MEGALITH_CHECK(context.sequence_length > 0 && context.vocab_size > 0);
  parts_->context.ordering = config.ordering;
  parts_->context.documents = config.documents;
  check_data_flags(config);
  const auto split = parse_split(config.split.empty() ? kDefaultSplit : config.split);
  if (config.mock && !config.split.empty()) info("no effect on --mock-data: --split");

  // Every list's files are opened together, so that the ranks can divide them.
  struct List {
    size_t split, first_path;
    PathList paths;
  };
  std::vector<List> lists;
  std::vector<PathToSplit> paths;
  const auto add_paths = [&](const PathList& list, const std::array<double, 3>& weights) {
    for (const std::string& path : list.paths) paths.push_back({path, weights});
    return paths.size() - list.paths.size();
  };
  const PathList shared = parse_paths("--data-path", config.paths);
  const PathList held_out = parse_paths("--held-out-data-path", config.held_out_paths);
  add_paths(shared, split);
  const size_t first_held_out = add_paths(held_out, split);
  for (size_t k = 0; k < 3; ++k) {
    if (split[k] > 0)
      lists.push_back(k > 0 && !held_out.paths.empty() ? List{k, first_held_out, held_out}
                                                       : List{k, 0, shared});

    PathList own = parse_paths(kSplitFlags[k], *per_split_paths(config)[k]);
    if (config.ordering == Ordering::kNeox) {
      own.weights.resize(own.paths.size(), 1);  // Even a single path is treated as a blend.
    } else if (own.paths.size() == 1) {
      own.weights.clear();  // Megatron blends a lone --data-path only.
    }
    std::array<double, 3> whole{};
    whole[k] = 1;
    lists.push_back({k, add_paths(own, whole), own});
  }
  std::optional<DataCache> own_cache;
  if (!cache)
    cache = &own_cache.emplace(
        DataCache::Options{config.cache_folder, !config.cache_folder.empty()}, alone());
  const std::vector<SplitTokenFile> files = open_data_paths(paths, config, parts_->context, *cache);
  for (const List& list : lists)
    parts_->add(list.split, list.paths, std::span(files).subspan(list.first_path));
}

Corpus::~Corpus() = default;

int64_t Corpus::samples_per_epoch(Split split) const {
  if (parts_->mock) return kMockEpoch;
  int64_t samples = 0;
  for (const Slice& slice : parts_->sources[size_t(split)].slices) {
    samples += slice.samples_per_epoch(parts_->context.sequence_length);
  }
  return samples;
}

std::unique_ptr<Dataset> Corpus::shuffled(Split split, int64_t samples) const {
  if (parts_->mock) return make_mock(split, samples, parts_->context);
  return blend(split, first_state(split, samples), samples);
}

BlendState Corpus::first_state(Split split, int64_t samples) const {
  const Source& source = parts_->with_data(split);
  return first_blend_state(source.slices, source.weights, samples, parts_->context);
}

std::vector<std::pair<std::string, int64_t>> Corpus::sources(Split split) const {
  std::vector<std::pair<std::string, int64_t>> all;
  for (const Slice& slice : parts_->sources[size_t(split)].with_a_share())
    all.emplace_back(slice.path, slice.samples_per_epoch(parts_->context.sequence_length));
  return all;
}

std::unique_ptr<Blend> Corpus::blend(Split split, const BlendState& state, int64_t samples) const {
  const DataContext& context = parts_->context;
  const Source& source = parts_->with_data(split);
  for (const Slice& slice : source.slices) {
    if (slice.tokens > context.sequence_length) continue;
    warn_of("odd-data", "{} has only {} tokens of {} data, which repeat to fill a sample of {}",
            slice.file->name(), slice.tokens, kSplitNames[size_t(split)], context.sequence_length);
  }
  // Megatron rounds each part's size up.
  int64_t size = source.weights.empty() ? samples : 0;
  for (const double share : normalised(source.weights))
    size += int64_t(std::ceil(double(samples) * share));
  if (source.weights.empty() && source.slices.size() == 1)
    size = std::max(size, samples_in_order(source.slices[0], state.sources[0].planned, context));
  return std::make_unique<Blend>(source.with_a_share(), state, size, context);
}

std::unique_ptr<Dataset> Corpus::in_order(Split split) const {
  if (parts_->mock) return make_mock(split, kMockEpoch, parts_->context);
  return make_in_order(parts_->with_data(split).slices, parts_->context);
}

std::string Corpus::digest(Split split) const {
  Hasher hasher;
  for (const Slice& slice : parts_->sources[size_t(split)].slices) hasher.add(slice.file->digest());
  return hasher.digest().xxh3;
}

std::string Corpus::describe(Split split) const {
  if (parts_->mock) return "mock data";
  const Source& source = parts_->sources[size_t(split)];
  if (source.slices.empty()) {
    return source.why_empty.empty() ? "no data" : fmt::format("no data ({})", source.why_empty);
  }
  int64_t tokens = 0, sequences = 0;
  for (const Slice& slice : source.slices) {
    tokens += slice.tokens;
    sequences += slice.end - slice.begin;
  }
  return fmt::format(
      "{} tokens in {}{}", human_count(tokens), count_of(sequences, "sequence"),
      source.slices.size() > 1 ? fmt::format(" of {} files", source.slices.size()) : "");
}

}  // namespace megalith
