// The rows that `eval` scores one by one.
#pragma once

#include "base/error.h"
#include "data/examples/forms/fields.h"
#include "eval/scored_model.h"

namespace megalith {

struct EvalRow {
  std::string place;  // "FILE, line 12"
  RawRow raw;         // Strict JSON, on one line.
  size_t right_choice = 0;

  // Runs `read` on its fields, and names the row in any error.
  template <typename Read>
  auto reading(const ExampleRules& rules, const Read& read) const {
    try {
      Fields fields = Fields::of_row(raw, rules.ignored_fields);
      return read(fields);
    } catch (const Error& error) {
      refuse("{}: {}", place, error.what());
    }
  }
};

// Those of the config's split, which are the ones that training held out.
std::vector<EvalRow> read_eval_rows(const ScoredModel& model);

// What the first row is for. It never reads a pipe.
EvalTask detect_task(const EvalConfig& config);

// Keeps at most `count` rows, evenly spread, since a file may be sorted.
template <typename Row>
void keep_spread(std::vector<Row>& rows, std::optional<int64_t> count) {
  if (!count || *count >= std::ssize(rows)) return;
  std::vector<Row> kept;
  kept.reserve(*count);
  for (int64_t i = 0; i < *count; ++i)
    kept.push_back(std::move(rows[i * std::ssize(rows) / *count]));
  rows = std::move(kept);
}

}  // namespace megalith
