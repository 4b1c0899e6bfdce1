#include "data/data_kind.h"

#include "base/error.h"
#include "base/log.h"
#include "data/data_files.h"
#include "data/data_path.h"
#include "data/examples/forms/row_forms.h"

namespace megalith {
namespace {

constexpr int kRowsToLookAt = 64;

void look_at_file(const fs::path& path, const DataConfig& config, DataPreview& look) {
  const std::unique_ptr<RowReader> reader = open_rows(path, config);
  look.seen = true;
  const bool is_table = reader->is_table();
  if (!is_table && (!reader->is_json() || is_plain_text_name(path))) {
    look.only_rows = false;
    return;
  }
  look.lacks_text |= is_table && !has_name(reader->columns(), config.json_key);
  RawRow row;
  for (int i = 0; i < kRowsToLookAt && reader->read(row); ++i) {
    const Fields fields = Fields::of_row(row, config.examples.ignored_fields);
    const Form form = form_of(fields, config);
    const bool answers = form != Form::kUnknown && form != Form::kText;
    look.lacks_text |= (i == 0 || answers) && fields.peek(config.json_key).is_null() &&
                       (answers || !fields.has_null(config.json_key));
    look.has_answers |= answers;
    look.has_weights |= number_in(fields.peek("weight")).value_or(1) != 1;
    look.only_ids &= form == Form::kIds;
  }
}

// Each path, with the split that would be read from it.
std::vector<std::pair<std::string, std::string_view>> paths_and_splits(const DataConfig& config) {
  std::vector<std::pair<std::string, std::string_view>> all;
  const auto shares = parse_split(config.split.empty() ? kDefaultSplit : config.split);
  for (const std::string& path : parse_paths("--data-path", config.paths).paths)
    all.emplace_back(path, split_to_locate(shares));
  for (size_t k = 0; k < 3; ++k) {
    std::array<double, 3> whole{};
    whole[k] = 1;
    for (const std::string& path : parse_paths(kSplitFlags[k], *per_split_paths(config)[k]).paths)
      all.emplace_back(path, split_to_locate(whole));
  }
  return all;
}

}  // namespace

DataPreview preview_data(const DataConfig& config, bool may_download) {
  DataPreview look{.only_rows = !config.mock};
  for (const auto& [path, split] : paths_and_splits(config)) {
    try {
      if (!is_text_path(path, config)) {
        look.only_rows &=
            path.find(".json") != path.npos || is_table_name(path) || path.ends_with(".parquet");
      } else if (may_download || !is_hub_data(path)) {
        const fs::path first = locate_data(path, split).front();
        if (fs::is_regular_file(first)) look_at_file(first, config, look);
      }
    } catch (const Error&) {
      continue;  // The reader that opens it later will report the error.
    }
  }
  look.only_ids &= look.has_answers;
  return look;
}

DataKind choose_kind(const DataConfig& config, const DataPreview& look, bool prefers_examples) {
  if (config.kind) return *config.kind;
  if (config.examples.objective) return DataKind::kExamples;
  const bool asked = config.examples != ExampleRules() || prefers_examples;
  if (look.lacks_text || (look.only_rows && asked)) return DataKind::kExamples;
  if (look.has_answers) {
    info(
        "the rows are read as documents, by their \"{}\"; add --data-kind examples to learn only "
        "their answers",
        config.json_key);
  }
  if (look.has_weights) {
    refuse(
        "the rows have a \"weight\", which documents cannot; add --data-kind examples to heed it, "
        "or "
        "--data-kind documents to do without");
  }
  return DataKind::kDocuments;
}

std::vector<std::string> unused_data_flags(const DataConfig& config) {
  const bool examples = config.kind == DataKind::kExamples;
  const ExampleRules& rules = config.examples;
  std::vector<std::string> unused;
  for (const auto& [flag, for_examples, given] :
       {std::tuple("--prompt-key", true, !rules.prompt_key.empty()),
        {"--completion-key", true, !rules.completion_key.empty()},
        {"--messages-key", true, !rules.messages_key.empty()},
        {"--ignore-fields", true, !rules.ignored_fields.empty()},
        {"--chat-template-kwargs", true, !rules.template_variables.empty()},
        {"--chat-template-date", true, !rules.template_date.empty()},
        {"--holdout", true, rules.holdout.has_value()},
        {"--long-examples", true, rules.long_examples != LongExamples::kSkip},
        {"--chat-template", true, !rules.chat_template.empty()},
        {"--train-on-prompt", true, rules.train_on_prompt},
        {"--no-packing", true, rules.no_packing},
        {"--no-bos", false, config.marks == DocumentMarks::kEndOnly},
        {"--eod-id", false, config.documents.end_token.has_value()},
        {"--eod-mask-loss", false, config.documents.mask_loss},
        {"--sample-order", false, config.ordering != Ordering::kMegatron}}) {
    if (given && for_examples != examples)
      unused.push_back(fmt::format("{} (with {})", flag, examples ? "examples" : "documents"));
  }
  return unused;
}

bool packs_rows(const DataConfig& config) {
  return config.kind == DataKind::kExamples
             ? !config.examples.no_packing || config.examples.has_preferences()
             : config.documents.reset_attention;
}

}  // namespace megalith
