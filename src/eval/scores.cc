#include "eval/scores.h"

#include <cmath>
#include <numeric>

#include "base/strings.h"
#include "io/json.h"

namespace megalith {
namespace {

struct Estimate {
  double mean = NAN, standard_error = NAN;
};

// Of one model's field, or with `minus` of the difference between two, row by row.
Estimate estimate(std::span<const ModelScores> models, const std::string& name, size_t model,
                  std::optional<size_t> minus = {}) {
  std::vector<double> values;
  for (size_t row = 0; row < models[0].rows.size(); ++row) {
    const auto value_of = [&](const ModelScores& scores) {
      const OrderedJson value = scores.rows[row].fields.value(name, OrderedJson());
      return value.is_number() ? value.get<double>() : NAN;
    };
    if (std::isnan(value_of(models.front())) || std::isnan(value_of(models.back()))) continue;
    values.push_back(value_of(models[model]) - (minus ? value_of(models[*minus]) : 0));
  }
  const auto count = double(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return {mean, std::sqrt(squares / (count - 1) / count)};
}

int64_t scored_rows(std::span<const ModelScores> models) {
  int64_t count = 0;
  for (size_t row = 0; row < models[0].rows.size(); ++row) {
    count += std::ranges::all_of(models, [&](const ModelScores& scores) {
      return scores.rows[row].fields.value(scores.averaged[0], OrderedJson()).is_number();
    });
  }
  return count;
}

void add_means(std::span<const ModelScores> models, size_t model, std::optional<size_t> minus,
               OrderedJson& json) {
  for (const std::string& name : models[0].averaged) {
    const auto [mean, error] = estimate(models, name, model, minus);
    json[name] = mean;
    json[name + "_stderr"] = error;
  }
}

std::string with_error(const OrderedJson& json, const std::string& name, bool is_signed) {
  if (!json.contains(name)) return "";
  if (json[name].is_number_integer()) return human_count(json[name]);
  const double value = json[name], error = json.value(name + "_stderr", double(NAN));
  return (is_signed ? fmt::format("{:+.4f}", value) : fmt::format("{:.4f}", value)) +
         (std::isnan(error) ? "" : fmt::format(" +- {:.4f}", error));
}

}  // namespace

OrderedJson scores_json(std::span<const ModelScores> models) {
  const auto of_model = [&](size_t model) {
    OrderedJson json = OrderedJson::object();
    add_means(models, model, {}, json);
    json.update(models[model].totals);
    if (!models[0].rows.empty()) json["rows"] = scored_rows(models);
    return json;
  };
  OrderedJson json = of_model(0);
  if (models.size() == 1) return json;
  json["compare"] = of_model(1);
  OrderedJson difference = OrderedJson::object();
  add_means(models, 0, 1, difference);
  if (json.contains("loss") && json["tokens"] == json["compare"]["tokens"])
    difference["loss"] = json["loss"].get<double>() - json["compare"]["loss"].get<double>();
  json["difference"] = difference;
  return json;
}

std::string scores_text(std::span<const ModelScores> models) {
  const OrderedJson json = scores_json(models);
  if (models.size() == 1 && models[0].rows.empty()) {
    return fmt::format("loss {:.6f}, perplexity {:.4f}, over {} tokens\n",
                       json["loss"].get<double>(), json["perplexity"].get<double>(),
                       human_count(json["tokens"]));
  }
  std::vector<std::vector<std::string>> table{{""}};
  for (const ModelScores& scores : models) table[0].push_back(on_one_line(scores.model));
  if (models.size() > 1) table[0].emplace_back("difference");
  for (const auto& [name, value] : json.items()) {
    if (!value.is_number() || name.ends_with("_stderr")) continue;
    std::vector<std::string>& row =
        table.emplace_back(std::vector{name, with_error(json, name, false)});
    if (models.size() > 1)
      row.insert(row.end(), {with_error(json["compare"], name, false),
                             with_error(json["difference"], name, true)});
  }
  std::vector<size_t> widths(table[0].size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) text += fmt::format("{:<{}}   ", row[i], widths[i]);
    text.replace(text.find_last_not_of(' ') + 1, text.npos, "\n");
  }
  return text;
}

std::string row_line(std::span<const ModelScores> models, size_t row) {
  const RowScore& own = models[0].rows[row];
  OrderedJson json = {{"place", own.place}};
  json.update(own.fields);
  if (models.size() > 1) json["compare"] = models[1].rows[row].fields;
  return with_member(json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace), "row",
                     own.row) +
         "\n";
}

}  // namespace megalith
