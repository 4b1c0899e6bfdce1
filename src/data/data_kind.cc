// Whether the data is examples or documents.
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "data/data_path.h"
#include "data/examples.h"

namespace megalith {
namespace {

constexpr int kRowsToLookAt = 64;

void look_at_file(const std::string& path, const DataConfig& config, FirstLook& look) {
  RowReader reader = open_rows(path, config);
  look.seen = true;
  if (is_table_name(path) && !reader.is_json()) {
    look.lacks_text = true;
    look.only_ids = false;
    RawRow row;
    look.has_answers |= reader.read(row) && form_of(fields_of(row.parse()), config) > Form::kText;
    return;
  }
  if (!reader.is_json() || is_plain_text_name(path)) {
    look.only_rows = false;
    return;
  }
  RawRow row;
  for (int i = 0; i < kRowsToLookAt && reader.read(row); ++i) {
    const Json object = row.parse();
    const Form form = form_of(fields_of(object), config);
    const bool answers = form != Form::kUnknown && form != Form::kText;
    look.lacks_text |= (i == 0 || answers) && !object.contains(config.json_key);
    look.has_answers |= answers;
    look.only_ids &= form == Form::kIds;
  }
}

}  // namespace

FirstLook look_at(const DataConfig& config) {
  FirstLook look{.only_rows = !config.mock};
  for (const std::string& path : all_data_paths(config)) {
    try {
      if (!is_text_path(path, config)) {
        look.only_rows &= path.find(".json") != path.npos || is_table_name(path);
      } else if (std::error_code unreadable; fs::is_regular_file(path, unreadable)) {
        look_at_file(path, config, look);
      }
    } catch (const Error&) {
      continue;  // Whichever reader comes next will meet that fault, and name it.
    }
  }
  look.only_ids &= look.has_answers;
  return look;
}

DataKind choose_kind(const DataConfig& config, const FirstLook& look, bool prefers_examples) {
  if (config.kind) return *config.kind;
  const bool asked = config.examples != ExampleRules() || prefers_examples;
  if (look.lacks_text || (look.only_rows && asked)) return DataKind::kExamples;
  if (look.has_answers) {
    info(
        "the rows are read as documents, by their \"{}\"; add --data-kind examples to learn only "
        "their answers",
        config.json_key);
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
        {"--chat-template", true, !rules.chat_template.empty()},
        {"--train-on-prompt", true, rules.train_on_prompt},
        {"--no-packing", true, rules.no_packing},
        {"--data-cache-path", false, !config.cache_folder.empty()},
        {"--eod-mask-loss", false, config.documents.mask_loss},
        {"--sample-order", false, config.ordering != Ordering::kMegatron}}) {
    if (given && for_examples != examples)
      unused.push_back(fmt::format("{} (with {})", flag, examples ? "examples" : "documents"));
  }
  return unused;
}

}  // namespace megalith
