#include "train/metrics/curves.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "io/json.h"

namespace megalith {
namespace {

using Points = std::vector<Curves::Point>;

constexpr size_t kMostPoints = 512;
constexpr std::string_view kHeldOut = "validation_";
constexpr std::pair<std::string_view, std::string_view> kPanels[] = {
    {"reward", "Reward"},
    {"loss", "Loss"},
    {"rewards/accuracies", "Preference accuracy"},
    {"mean_token_accuracy", "Token accuracy"},
    {"completions/mean_length", "Completion length"},
    {"learning_rate", "Learning rate"},
    {"grad_norm", "Gradient norm"}};

bool is_drawn(std::string_view name) {
  if (name.starts_with(kHeldOut)) name.remove_prefix(kHeldOut.size());
  return std::ranges::any_of(kPanels, [&](const auto& panel) { return panel.first == name; });
}

void merge_into(Curves::Point& point, const Curves::Point& next) {
  point.count += next.count;
  point.value += (next.value - point.value) * double(next.count) / double(point.count);
  point.step = next.step;
}

// An axis whose ends and ticks are round numbers.
struct Axis {
  Axis(double low, double high, double least_tick) {
    const double span =
        high - low > 1e-9 * std::abs(high) + 1e-30 ? high - low : std::abs(high) + (high == 0);
    const double rough = std::max(span / 5, least_tick),
                 unit = std::pow(10, std::floor(std::log10(rough)));
    tick = unit * (rough <= unit ? 1 : rough <= 2 * unit ? 2 : rough <= 5 * unit ? 5 : 10);
    first = std::floor(low / tick);
    ticks = std::max(1, int(std::ceil(high / tick) - first));
  }

  double value_at(int nth) const { return (first + nth) * tick + 0.0; }
  double share_of(double value) const { return (value / tick - first) / ticks; }

  double tick, first;
  int ticks;
};

constexpr int kPanelWidth = 480, kPanelHeight = 270, kLeft = 64, kTop = 36, kPlotWidth = 390,
              kPlotHeight = 190;

std::string draw_panel(std::string_view title, const Points& training, const Points& validation) {
  Points all = training;
  all.insert(all.end(), validation.begin(), validation.end());
  const auto [low, high] = std::ranges::minmax(all, {}, &Curves::Point::value);
  const auto [first, last] = std::ranges::minmax(all, {}, &Curves::Point::step);
  const Axis across(double(first.step), double(last.step), 1), up(low.value, high.value, 0);
  const auto x = [&](double step) { return kLeft + kPlotWidth * across.share_of(step); };
  const auto y = [&](double value) { return kTop + kPlotHeight * (1 - up.share_of(value)); };

  std::string svg = fmt::format(
      R"(<text x="{}" y="22" font-size="14" font-weight="bold">{}</text>)", kLeft, title);
  for (int nth = 0; nth <= up.ticks; ++nth) {
    svg += fmt::format(
        R"(<path d="M{0} {1:.1f}h{2}" stroke="#ddd"/><text x="{0}" y="{1:.1f}" dx="-6" dy="4" text-anchor="end">{3:.5g}</text>)",
        kLeft, y(up.value_at(nth)), kPlotWidth, up.value_at(nth));
  }
  for (int nth = 0; nth <= across.ticks; ++nth) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}{:.0f}</text>)",
                       x(across.value_at(nth)), kTop + kPlotHeight + 18, nth == 0 ? "step " : "",
                       across.value_at(nth));
  }
  for (int right = kLeft + kPlotWidth;
       const auto& [points, name, colour] :
       {std::tuple(&training, "training", "#2563eb"), {&validation, "validation", "#c2410c"}}) {
    if (points->empty()) continue;
    std::string line;
    for (const Curves::Point& point : *points) {
      const double left = x(double(point.step)), top = y(point.value);
      line += fmt::format("{:.1f},{:.1f} ", left, top);
      if (points->size() <= 20)
        svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"/>)", left, top,
                           colour);
    }
    svg += fmt::format(
        R"(<polyline points="{0}" fill="none" stroke="{1}" stroke-width="1.5"/><text x="{2}" y="22" text-anchor="end" fill="{1}">{3}</text>)",
        line, colour, std::exchange(right, right - 60), name);
  }
  return svg;
}

}  // namespace

Curves::Series read_curves(std::string_view svg) {
  constexpr std::string_view kOpen = "<metadata>";
  const size_t open = svg.find(kOpen), close = svg.find("</metadata>");
  if (open == svg.npos || close == svg.npos || close < open) return {};
  try {
    Curves::Series series;
    const Json stored =
        parse_json(svg.substr(open + kOpen.size(), close - open - kOpen.size()), "");
    for (const auto& [name, points] :
         stored.get<std::map<std::string, std::vector<std::array<double, 3>>>>()) {
      for (const auto& [step, count, value] : points) {
        if (!is_drawn(name) || std::min(step, count - 1) < 0 ||
            std::max({step, count, std::abs(value)}) > 1e15)
          continue;
        series[name].push_back({int64_t(step), int64_t(count), value});
      }
    }
    return series;
  } catch (const std::exception&) {
    return {};
  }
}

std::string draw_curves(const Curves::Series& series) {
  const auto points_of = [&](const std::string& name) {
    return series.contains(name) ? series.at(name) : Points();
  };
  std::string panels;
  int count = 0;
  for (const auto& [name, title] : kPanels) {
    const Points training = points_of(std::string(name)),
                 validation = points_of(fmt::format("{}{}", kHeldOut, name));
    // GRPO's loss is near 0 whatever it learns.
    if ((training.empty() && validation.empty()) || (name == "loss" && series.contains("reward")))
      continue;
    panels += fmt::format("<g transform=\"translate({} {})\">{}</g>\n", count % 2 * kPanelWidth,
                          count / 2 * kPanelHeight, draw_panel(title, training, validation));
    ++count;
  }
  Json stored = Json::object();
  for (const auto& [name, points] : series) {
    for (const auto& [step, values, mean] : points) stored[name].push_back({step, values, mean});
  }
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="11">)"
      "\n<metadata>{}</metadata>\n"
      R"(<rect width="100%" height="100%" fill="white"/>)"
      "\n{}</svg>\n",
      2 * kPanelWidth, (count + 1) / 2 * kPanelHeight, dump_json(stored), panels);
}

Curves::Curves(fs::path path, int64_t start) : path_(std::move(path)) {
  if (start > 0) series_ = read_curves(peek_file(path_));
  for (auto& [name, points] : series_)
    std::erase_if(points, [&](const Point& point) { return point.step > start; });
}

// Every point but the last is the mean of equally many values. That number doubles whenever there
// would be too many points.
void Curves::add(const std::string& name, int64_t step, double value) {
  if (!is_drawn(name) || !std::isfinite(value)) return;
  Points& points = series_[name];
  if (points.size() > kMostPoints) {
    for (size_t i = 0; i < points.size(); ++i)
      i % 2 == 0 ? void(points[i / 2] = points[i]) : merge_into(points[i / 2], points[i]);
    points.resize((points.size() + 1) / 2);
  }
  const Point next{step, 1, value};
  if (!points.empty() && points.back().count < points[0].count)
    return merge_into(points.back(), next);
  points.push_back(next);
}

void Curves::write() try {
  if (!series_.empty()) write_file_atomically(path_, draw_curves(series_));
} catch (const Error& error) {
  if (!std::exchange(has_warned_, true))
    warn_of("not-saved", "the curves are not drawn: {}", error.what());
}

}  // namespace megalith
