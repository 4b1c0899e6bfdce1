#include "data/examples/splits.h"

#include <map>

#include "base/caught.h"
#include "base/log.h"
#include "base/philox.h"
#include "base/strings.h"
#include "data/data_files.h"
#include "data/data_path.h"

namespace megalith {
namespace {

using Refs = std::vector<ExampleRef>;

void report(const ExampleFile& file) {
  const ExampleNotes& notes = file.notes();
  const auto names = [](const std::set<std::string>& fields) {
    return on_one_line(join(std::vector(fields.begin(), fields.end()), ", "));
  };
  if (!notes.read_fields.empty()) {
    info("{}: fields read: {}{}", file.name(), names(notes.read_fields),
         notes.unread_fields.empty() ? "" : "; not read: " + names(notes.unread_fields));
  }
  constexpr std::string_view kWhat[OddRows::kKinds] = {
      "rows with no answer or label to learn are left out",
      "rows with an empty prompt or answer count as they are, unless you remove them",
      "rows have an unknown role, whose turns do not count as answers",
      "chats give several examples each, since the template rewrites earlier turns"};
  for (size_t kind = 0; kind < notes.odd.size(); ++kind) {
    const OddRows& odd = notes.odd[kind];
    if (odd.count == 0) continue;
    const std::string message = fmt::format("{}: {}: {}, the first on {}", file.name(), kWhat[kind],
                                            human_count(odd.count), odd.first);
    kind == OddRows::kSeveralExamples ? log_line(message) : log_warning("odd-data", message);
  }
}

void merge_sorted(const std::vector<int32_t>& more, std::vector<int32_t>& all) {
  std::vector<int32_t> merged;
  std::ranges::set_union(all, more, std::back_inserter(merged));
  all = std::move(merged);
}

class Gatherer {
 public:
  Gatherer(const DataConfig& config, const ExampleContext& context)
      : config_(config), context_(context) {}

  void add(const std::string& flag, const std::vector<std::string>& words,
           const std::array<double, 3>& weights) {
    const PathList list = parse_paths(flag, words);
    std::vector<Refs> training(list.paths.size());
    for (size_t i = 0; i < list.paths.size(); ++i) {
      const uint32_t file = open(list.paths[i], split_to_locate(weights));
      divide(file, weights, {&training[i], &splits_.lists[1].refs, &splits_.lists[2].refs});
      if (training[i].empty()) continue;
      splits_.notes.digest =
          FileDigest::of(splits_.notes.digest + files_[file]->notes().digest).xxh3;
      merge_sorted(files_[file]->notes().tokens_used, splits_.notes.tokens_used);
      merge_sorted(files_[file]->notes().tokens_counted, splits_.notes.tokens_counted);
    }
    mix(list, training);
  }

  ExampleSplits finish() {
    for (ExampleList& list : splits_.lists) {
      list.files = files_;
      list.has_pairs = config_.examples.has_preferences();
    }
    return std::move(splits_);
  }

 private:
  uint32_t open(const std::string& path, std::string_view named_split) {
    if (std::error_code unreadable;
        !is_text_path(path, config_) && fs::exists(path + ".idx", unreadable)) {
      refuse("{} is tokenised documents, which cannot be examples; add --data-kind documents",
             path);
    }
    const std::vector<fs::path> files = locate_data(path, named_split);
    const auto [known, is_new] = opened_.try_emplace(files, uint32_t(files_.size()));
    if (!is_new) return known->second;  // A pipe opens only once.
    const ExampleFile& file = *files_.emplace_back(context_.cache.open(
        {path, files, config_, context_.encoder, context_.vocab_size, context_.threads}));
    report(file);
    ExampleNotes& notes = splits_.notes;
    notes.has_messages |= file.notes().has_messages;
    notes.has_text |= file.notes().has_text;
    notes.read_fields.insert(file.notes().read_fields.begin(), file.notes().read_fields.end());
    notes.unread_fields.insert(file.notes().unread_fields.begin(),
                               file.notes().unread_fields.end());
    if (notes.sample_prompt.empty()) notes.sample_prompt = file.notes().sample_prompt;
    return known->second;
  }

  void count(double examples, const std::string& what) {
    if ((examples_ += examples) <= double(kMostExamples)) return;
    refuse("with {} there are more than the {} examples that a run may have; use fewer", what,
           human_count(kMostExamples));
  }

  // The examples of one row stay together.
  void divide(uint32_t file, const std::array<double, 3>& weights,
              const std::array<Refs*, 3>& parts) {
    const std::span<const ExampleEntry> entries = files_[file]->entries();
    count(double(entries.size()), files_[file]->name());
    const auto starts_row = [&](const ExampleEntry& entry) {
      return !(entry.flags & ExampleEntry::kSameRow) || &entry == entries.data();
    };
    const std::vector<uint8_t> split_of =
        assign_splits(std::ranges::count_if(entries, starts_row), weights,
                      config_.examples.holdout.value_or(Holdout::kSpread));
    if (weights[0] > 0) parts[0]->reserve(entries.size());
    int64_t row = -1;
    for (uint32_t i = 0; i < entries.size(); ++i) {
      row += starts_row(entries[i]);
      parts[split_of[row]]->push_back(
          {file, i, 0, int32_t(entries[i].tokens - 1), int32_t(entries[i].counted)});
      if (!config_.examples.has_preferences()) continue;
      ++i;
      MEGALITH_CHECK(i < entries.size());
      ExampleRef& pair = parts[split_of[row]]->back();
      pair.input_length += int32_t(entries[i].tokens - 1);
      pair.counted += int32_t(entries[i].counted);
    }
  }

  // An epoch has every example at least once. A path that is short of its share repeats.
  void mix(const PathList& list, std::vector<Refs>& parts) {
    Refs& all = splits_.lists[0].refs;
    const auto weight_of = [&](size_t i) {  // Of each of its examples.
      return list.weights.empty() ? 1 : list.weights[i] / double(parts[i].size());
    };
    double least = INFINITY;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i].empty() && weight_of(i) > 0) least = std::min(least, weight_of(i));
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].empty()) continue;
      const double times = weight_of(i) / least;
      if (list.weights.size() > 1)
        info("{}: an epoch has its examples {:.4g} times, by its weight", list.paths[i], times);
      count(double(parts[i].size()) * (times - 1), "the repeats that these weights ask for");
      if (all.empty() && times == 1) {
        all = std::move(parts[i]);
        continue;
      }
      const size_t start = all.size();
      for (size_t k = 0; k < parts[i].size(); ++k)
        all.resize(start + std::llround(double(k + 1) * times), parts[i][k]);
    }
  }

  const DataConfig& config_;
  const ExampleContext& context_;
  std::vector<std::shared_ptr<const ExampleFile>> files_;
  std::map<std::vector<fs::path>, uint32_t> opened_;
  double examples_ = 0;
  ExampleSplits splits_;
};

}  // namespace

Example ExampleList::read(const ExampleRef& ref) const {
  Example example = files[ref.file]->read(ref.index);
  if (has_pairs) return example;
  const auto keep_piece = [&](auto& values) {
    if (values.empty()) return;
    values.erase(values.begin(), values.begin() + ref.first);
    values.resize(ref.input_length + 1);
  };
  keep_piece(example.ids);
  keep_piece(example.weights);
  keep_piece(example.labels);
  return example;
}

std::vector<Example> ExampleList::read_all(const ExampleRef& ref) const {
  std::vector<Example> all;
  all.push_back(read(ref));
  if (has_pairs) all.push_back(files[ref.file]->read(ref.index + 1));
  return all;
}

void within_memory(const DataConfig& config, const std::function<void()>& work) try {
  work();
} catch (const std::exception&) {
  if (caught_error().cause() != cause::kHostOom) throw;
  throw Error(Status::kRefused, cause::kHostOom,
              fmt::format("the examples of {:.300} do not fit in the memory that this process may "
                          "have; raise its limit, or use fewer",
                          join(all_data_paths(config), ", ")));
}

std::vector<uint8_t> assign_splits(int64_t rows, const std::array<double, 3>& weights,
                                   Holdout holdout) {
  const std::array<int64_t, 4> bounds = split_bounds(weights, rows);
  std::vector<uint8_t> split_of(rows);
  const int64_t held = rows - bounds[1], tested = rows - bounds[2];
  for (int64_t k = 0; k < held; ++k) {
    if (holdout == Holdout::kTail) {
      split_of[bounds[1] + k] = bounds[1] + k < bounds[2] ? 1 : 2;
      continue;
    }
    // Varies the offset within each interval, since a fixed one could align with a pattern in the
    // file.
    const int64_t begin = k * rows / held, end = (k + 1) * rows / held;
    const int64_t row = begin + draw({}, uint32_t(k), 0, 0)[0] % (end - begin);
    split_of[row] = (k + 1) * tested / held > k * tested / held ? 2 : 1;
  }
  return split_of;
}

ExampleSplits read_examples(const DataConfig& config, const ExampleContext& context) {
  check_data_flags(config);
  if (config.mock) refuse("--mock-data makes no examples; drop it, or --data-kind examples");
  Gatherer gatherer(config, context);
  if (!config.paths.empty()) gatherer.add("--data-path", config.paths, parse_split(config.split));
  for (size_t k = 0; k < 3; ++k) {
    std::array<double, 3> whole{};
    whole[k] = 1;
    gatherer.add(kSplitFlags[k], *per_split_paths(config)[k], whole);
  }
  return gatherer.finish();
}

}  // namespace megalith
