#include "base/strings.h"
#include "config/job_file.h"
#include "config/run_config.h"
#include "eval/multiple_choice.h"
#include "fuzz/targets.h"

namespace megalith::fuzz {

// What is read, written out and read again stays the same.
void job_file(std::string_view input) {
  const auto read = [](std::string_view text, std::string& written) {
    RunConfig config;
    FlagTable table;
    add_train_flags(table, config);
    Settings settings{{kJobFileFlag, {folder_of(text, {"job.yaml"}) / "job.yaml"}}};
    expand_job_files(table, settings);
    for (const Flag& flag : table.flags()) {
      if (settings.contains(flag.name)) written += job_file_line(flag, settings[flag.name]) + "\n";
    }
    return settings;
  };
  std::string written, again;
  const Settings settings = read(input, written);
  const bool is_ascii =
      std::ranges::all_of(written, [](char c) { return c > 0; }) && !contains(written, "\\");
  if (!settings.empty() && is_ascii) MEGALITH_CHECK(read(written, again) == settings);
}

void questions(std::string_view input) {
  std::vector<EvalRow> rows;
  for (const std::string_view part : parts_of(input))
    rows.push_back({"a row", {std::string(part)}});
  find_right_choices(rows, {});
  for (const EvalRow& row : rows)
    MEGALITH_CHECK(row.right_choice < read_question(row, {}).choices.size());
}

}  // namespace megalith::fuzz
