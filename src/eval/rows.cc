#include "eval/rows.h"

#include "base/os/machine.h"
#include "base/strings.h"
#include "data/data_files.h"
#include "data/data_kind.h"
#include "data/examples/splits.h"
#include "eval/multiple_choice.h"

namespace megalith {
namespace {

constexpr int64_t kMostEvalRows = 2'000'000, kMostEvalBytes = int64_t{4} << 30;

bool has_preference(const Values& names) {
  return (has_name(names, "chosen") && has_name(names, "rejected")) ||
         has_name(names, "rejected_response");
}

std::unique_ptr<RowReader> open_eval_rows(const fs::path& path, const DataConfig& data) {
  return std::make_unique<RowReader>(path, [&data](const Values& names) {
    return form_of(names, data) != Form::kUnknown || has_choices(names) || has_preference(names);
  });
}

// The paths that give the split, and how --split divides each.
std::pair<Values, std::array<double, 3>> sources_of(const EvalConfig& config) {
  const DataConfig& data = config.data;
  check_data_flags(data);
  if (!data.paths.empty())
    return {parse_paths("--data-path", data.paths).paths, parse_split(data.split)};
  const auto k = size_t(config.split());
  std::array<double, 3> whole{};
  whole[k] = 1;
  return {parse_paths(kSplitFlags[k], *per_split_paths(data)[k]).paths, whole};
}

// Training divides only the rows that give an example, so its own reader says which it held out.
std::set<std::string> places_held_out(const ScoredModel& model) {
  DataConfig data = model.config.data;
  if (model.config.task == EvalTask::kPreference) {
    data.examples.objective = ObjectiveKind::kDpo;
  } else if (choose_kind(data, preview_data(data), /*prefers_examples=*/false) ==
             DataKind::kDocuments) {
    refuse(
        "--split divides documents only when they are scored together; leave it out, and give the "
        "held-out rows as a file");
  }
  data.kind = DataKind::kExamples;
  ExampleCache cache(data.cache_folder, /*writes=*/true, alone());
  const ExampleSplits splits =
      read_examples(data, {model.encoder, cache, model.checkpoint.config().spec.vocab,
                           choose_threads(model.config.common.threads).count});
  const ExampleList& list = splits.lists[size_t(model.config.split())];
  std::set<std::string> places;
  for (const ExampleRef& ref : list.refs) places.insert(list.place(ref));
  return places;
}

}  // namespace

std::vector<EvalRow> read_eval_rows(const ScoredModel& model) {
  const EvalConfig& config = model.config;
  const auto [paths, shares] = sources_of(config);
  std::optional<std::set<std::string>> held_out;
  if (std::ranges::count(shares, 0) < 2 && config.task != EvalTask::kMultipleChoice)
    held_out = places_held_out(model);
  std::vector<EvalRow> kept;
  int64_t count = 0, bytes = 0;
  for (const std::string& path : paths) {
    std::vector<EvalRow> rows;
    for (const fs::path& file : locate_data(path, split_to_locate(shares))) {
      const std::unique_ptr<RowReader> reader = open_eval_rows(file, config.data);
      if (!reader->is_table() && !reader->is_json())
        refuse("{} has no rows to score one by one; use JSON Lines, CSV or Parquet", file.string());
      for (RawRow raw; reader->read(raw);) {
        if (++count > kMostEvalRows || (bytes += std::ssize(raw.json)) > kMostEvalBytes) {
          refuse("with {} there are over {} rows or {} to score one by one; use fewer",
                 file.string(), human_count(kMostEvalRows), human_bytes(kMostEvalBytes));
        }
        rows.push_back({fmt::format("{}, {}", on_one_line(file), reader->place(raw.line)),
                        {raw.on_one_line(), raw.line}});
      }
    }
    if (config.task == EvalTask::kMultipleChoice) find_right_choices(rows, config.data.examples);
    const std::vector<uint8_t> split_of = assign_splits(
        std::ssize(rows), shares, config.data.examples.holdout.value_or(Holdout::kSpread));
    for (size_t i = 0; i < rows.size(); ++i) {
      if (held_out ? held_out->contains(rows[i].place) : Split(split_of[i]) == config.split())
        kept.push_back(std::move(rows[i]));
    }
  }
  if (kept.empty()) refuse("there are no rows to score; check --data-path and --split");
  keep_spread(kept, config.max_rows);
  return kept;
}

EvalTask detect_task(const EvalConfig& config) {
  const DataConfig& data = config.data;
  if (!config.rewards.rewards.empty()) return EvalTask::kGeneration;
  if (data.mock || data.kind == DataKind::kDocuments || !needs_tokenizer(data) ||
      !preview_data(data).only_rows)
    return EvalTask::kLoss;
  const auto [paths, shares] = sources_of(config);
  if (paths.empty()) return EvalTask::kLoss;
  const fs::path file = locate_data(paths[0], split_to_locate(shares))[0];
  if (!fs::is_regular_file(file)) return EvalTask::kLoss;
  const std::unique_ptr<RowReader> reader = open_eval_rows(file, data);
  EvalRow first;
  if ((!reader->is_table() && !reader->is_json()) || !reader->read(first.raw))
    return EvalTask::kLoss;
  try {
    const Fields row = Fields::of_row(first.raw, data.examples.ignored_fields);
    // An empty choice is a fault of the row, but an empty list means that it is no question.
    Values names = row.keys();
    std::erase_if(names, [&](const std::string& name) {
      return is_one_of(name, {"choices", "options", "endings", "chosen", "rejected",
                              "rejected_response"}) &&
             !row.has_value(name);
    });
    return has_choices(names) ? EvalTask::kMultipleChoice
           : has_preference(names) && data.examples.completion_key.empty() ? EvalTask::kPreference
                                                                           : EvalTask::kLoss;
  } catch (const Error&) {
    return EvalTask::kLoss;  // Its reader will say what is wrong, and where.
  }
}

}  // namespace megalith
