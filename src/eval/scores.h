// The results of `eval`, and how they are shown.
#pragma once

#include <nlohmann/json.hpp>
#include <span>

namespace megalith {

using OrderedJson = nlohmann::ordered_json;

struct RowScore {
  std::string place;  // "FILE, line 12"
  std::string row;    // Its own JSON.
  // Its metrics and details. It is empty if the row was too long to be scored.
  OrderedJson fields = OrderedJson::object();
};

struct ModelScores {
  std::string model;
  std::vector<RowScore> rows;                  // None if only the mean loss was asked for.
  std::vector<std::string> averaged;           // The fields whose means over the rows are reported.
  OrderedJson totals = OrderedJson::object();  // Those that are not such means, like the loss.
};

// Each takes one model, or two that were scored on the same rows. Means cover only the rows that
// both could score.
OrderedJson scores_json(std::span<const ModelScores> models);
std::string scores_text(std::span<const ModelScores> models);
std::string row_line(std::span<const ModelScores> models, size_t row);

}  // namespace megalith
