#include "train/metrics/profiler.h"

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/log.h"
#include "base/strings.h"
#include "io/json.h"

namespace megalith {
namespace {

constexpr std::string_view kStepCategory = "step", kRest = "Host, between operations";
constexpr std::string_view kFileStart = R"({"traceEvents":[)";

void require_replaceable(const fs::path& path) {
  if (!path.has_filename() || fs::is_directory(path))
    refuse("--profile {} is a folder; name a file", path.string());
  if (fs::is_other(path)) refuse("--profile {} is a device or a pipe; name a file", path.string());
  if (fs::is_regular_file(path) && fs::file_size(path) > 0 &&
      !MappedFile(path).bytes().starts_with(kFileStart))
    refuse("--profile {} holds something other than a profile; name a new file", path.string());
}

// As the Trace Event Format has it, in microseconds.
Json event_of(const Timeline::Entry& entry, std::string_view category, int rank) {
  return {{"name", entry.activity.name},
          {"cat", category},
          {"ph", "X"},
          {"ts", entry.start * 1e6},
          {"dur", entry.seconds * 1e6},
          {"pid", rank},
          {"tid", rank},
          {"args", {{"flops", entry.activity.flops}, {"bytes", entry.activity.bytes}}}};
}

// On rank 0, returns the text of `rank`. Ranks are fetched one at a time, since a large job's texts
// would not all fit in memory.
std::string fetch(Group& ranks, int rank, std::string text) {
  if (rank == 0) return text;
  const auto pass = [&](void* data, size_t bytes) {
    const Tensor tensor = Tensor::on_host(data, DType::kU8, int64_t(bytes));
    ranks.run(ranks.rank() == 0 ? collective::SendRecv{.in = tensor, .from = rank}
                                : collective::SendRecv{.out = tensor, .to = 0});
  };
  size_t size = text.size();
  pass(&size, sizeof size);
  text.resize(size);
  pass(text.data(), size);
  return text;
}

// Each activity's mean over the steps and the ranks.
class CostTable {
 public:
  void add(const Json& event) {
    const double seconds = event["dur"].get<double>() / 1e6;
    const bool is_step = event["cat"] == kStepCategory;
    totals_[std::string(kRest)].seconds += is_step ? seconds : -seconds;
    Total& total = is_step ? steps_ : totals_[event["name"]];
    total.calls += 1;
    total.seconds += seconds;
    total.flops += event["args"]["flops"].get<double>();
    total.bytes += event["args"]["bytes"].get<double>();
  }

  Json rows() const {
    Json rows = Json::array();
    for (const auto& [name, total] : totals_) {
      const double seconds = std::max(total.seconds, 1e-9);
      rows.push_back({{"name", name},
                      {"calls", total.calls / steps_.calls},
                      {"seconds", total.seconds / steps_.calls},
                      {"share", total.seconds / steps_.seconds},
                      {"gflops", total.flops / seconds / 1e9},
                      {"gigabytes_per_second", total.bytes / seconds / 1e9}});
    }
    std::ranges::sort(rows.get_ref<Json::array_t&>(), std::greater(),
                      [](const Json& row) { return row["seconds"].get<double>(); });
    return rows;
  }

  std::string text() const {
    const auto cell = [](double value) { return value > 0 ? fmt::format("{:.1f}", value) : ""; };
    std::string text = fmt::format("{:<32}{:>8}{:>11}{:>8}{:>10}{:>8}", "In a step", "Calls", "ms",
                                   "Share", "GFLOP/s", "GB/s");
    for (const Json& row : rows()) {
      text += fmt::format("\n{:<32}{:>8g}{:>11.2f}{:>7.1f}%{:>10}{:>8}",
                          row["name"].get<std::string>(), row["calls"].get<double>(),
                          1e3 * row["seconds"].get<double>(), 100 * row["share"].get<double>(),
                          cell(row["gflops"]), cell(row["gigabytes_per_second"]));
    }
    return text + fmt::format("\n{:<40}{:>11.2f}", "All", 1e3 * steps_.seconds / steps_.calls);
  }

 private:
  struct Total {
    double calls = 0, seconds = 0, flops = 0, bytes = 0;
  };
  std::map<std::string, Total> totals_;
  Total steps_;
};

Span window_of(const RunConfig& run, int64_t first, int64_t end) {
  constexpr int64_t kUsualSteps = 3;
  const ProfileConfig& config = run.profile;
  if (!config.file.empty() && config.file == run.metrics_file)
    refuse("--profile and --metrics-file are both {}; name two files", config.file);
  if (!config.file.empty() && config.end && *config.end <= config.start.value_or(0))
    refuse("--profile-step-end must be above --profile-step-start, and above 0");
  // The first step is not typical, because it touches its memory for the first time.
  const int64_t last = std::min(end, config.end.value_or(end));
  const int64_t start = config.start.value_or(std::min(first + 1, last - 1));
  return {start, config.end.value_or(start + kUsualSteps)};
}

}  // namespace

void Profiler::precheck(const RunConfig& run, int64_t first, int64_t end) {
  if (!run.profile.file.empty() && !window_of(run, first, end).within({first, end}).empty())
    require_replaceable(run.profile.file);
}

Profiler::Profiler(const RunConfig& run, int64_t first, int64_t end, World& world,
                   Consensus& consensus)
    : path_(run.profile.file), world_(world), consensus_(consensus) {
  window_ = window_of(run, first, end);
  if (path_.empty()) return;
  if (window_.within({first, end}).empty()) {  // As when the job is started again.
    warn_of("not-saved", "there will be no profile, since this start has none of steps {} to {}",
            window_.first + 1, window_.end);
    path_.clear();
    return;
  }
  consensus.together([&] {
    if (world.rank() > 0) return;
    require_replaceable(path_);
    make_folders(fs::absolute(path_).parent_path());
    const AtomicFile trial(path_);
  });
}

void Profiler::watch(int64_t iteration, const std::function<bool()>& step) {
  if (path_.empty() || iteration < window_.first) return void(step());
  if (!timeline_) {
    consensus_.vote();  // The ranks' clocks start together.
    timeline_.emplace();
  }
  const Timeline::Recording recording(*timeline_);
  const double start = timeline_->now();
  if (!step()) return;
  steps_.push_back({{fmt::format("Step {}", iteration + 1)}, start, timeline_->now() - start});
}

void Profiler::finish() {
  if (path_.empty()) return;
  if (steps_.empty())
    warn_of("not-saved", "the run ended before step {}, so it has no profile", window_.first + 1);
  if (!steps_.empty()) write();
  path_.clear();
  timeline_.reset();
}

void Profiler::write() {
  Json own = Json::array();
  for (const auto& step : steps_) own.push_back(event_of(step, kStepCategory, world_.rank()));
  for (const auto& entry : timeline_->entries()) {
    if (entry.start > steps_.back().start + steps_.back().seconds)
      break;  // That step was cut short.
    own.push_back(event_of(entry, "operation", world_.rank()));
  }
  const std::string own_text = own.dump();

  std::optional<AtomicFile> file;
  CostTable table;
  // A failure to write the profile must not stop the run.
  auto attempt = [&, failed = false](const auto& work) mutable {
    try {
      if (!failed) work();
    } catch (const Error& error) {
      warn_of("not-saved", "the profile is lost, and the run goes on: {}", error.what());
      failed = true;
    }
  };
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (world_.rank() != 0 && world_.rank() != rank) continue;
    const std::string text = fetch(world_.host(), rank, own_text);
    if (world_.rank() > 0) continue;
    attempt([&] {
      if (rank == 0) file.emplace(path_).write(kFileStart);
      for (const Json& event : Json::parse(text)) table.add(event);
      const Json title = {{"name", "process_name"},
                          {"ph", "M"},
                          {"pid", rank},
                          {"args", {{"name", fmt::format("Rank {}", rank)}}}};
      file->write(fmt::format("{}\n{},{}", rank ? "," : "", title.dump(),
                              std::string_view(text).substr(1, text.size() - 2)));
    });
  }
  attempt([&] {
    if (!file) return;
    file->write(fmt::format("],\n\"operations\":{}}}\n", table.rows().dump()));
    file->commit();
    info("profile of {} on {}; ui.perfetto.dev opens {}{}", count_of(std::ssize(steps_), "step"),
         count_of(world_.size(), "rank"), path_, in_lines("\n" + table.text()));
  });
}

}  // namespace megalith
