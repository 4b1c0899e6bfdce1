#include "guard/diagnosis.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "guard/catalogue.h"

namespace megalith {
namespace {

using enum Weight;

struct Clue {
  const Log* log;
  const Sighting* sighting;
  std::string_view cause;
  Weight weight = kDirect;
  bool likely = false, is_phase = false;

  const Sighting::Mark& mark() const {
    return weight == kQuiet ? sighting->first : sighting->latest;
  }
  int64_t order() const { return mark().order; }
  LogLine line() const { return log->line_at(mark()); }
  int64_t steps_since() const { return log->progress - sighting->last_progress; }

  // Steps after an error may show that the job survived it, or be output that was held in a buffer.
  bool outlived() const { return weight != kQuiet && steps_since() >= 2; }

  auto rank() const {
    const Weight worth = outlived() ? std::max(weight, kExit) : weight;
    return std::tuple(worth, outlived(), likely, order());
  }

  Finding finding() const {
    LogLine where = line();
    return {.cause = std::string(cause),
            .evidence = where.text,
            .likely = likely || outlived(),
            .line = std::move(where)};
  }
};

bool comes_after(const Fact& fact, const Clue& clue) {
  const Sighting* seen = clue.log->find(fact.pattern);
  return seen && seen->last_order > clue.sighting->last_order;
}

bool was_survived(const Clue& clue) {
  constexpr int64_t kManySteps = 10;
  if (clue.weight == kQuiet) return false;
  const Sighting* exit = clue.log->find(fact::kBadExit.pattern);
  const bool was_restarted = exit && clue.log->progress - exit->last_progress >= 5 * kManySteps;
  if (was_restarted && clue.steps_since() >= kManySteps) return true;
  if (comes_after(fact::kBadExit, clue)) return false;
  return comes_after(fact::kFinished, clue) || (clue.steps_since() >= kManySteps && !exit);
}

std::vector<Clue> gather_clues(const LogReader& reader) {
  std::vector<Clue> clues;
  const auto shown = [&](const Fact* fact) { return reader.shows(*fact); };
  for (const Cause& cause : catalogue()) {
    for (const Log& log : reader.logs()) {
      if (const Sighting* ours = log.find(own_pattern(cause.id)))
        clues.push_back({&log, ours, cause.id});
    }
    for (const Sign& sign : cause.signs) {
      if (!std::ranges::all_of(sign.with, shown) || std::ranges::any_of(sign.unless, shown))
        continue;
      for (const Log& log : reader.logs()) {
        const Clue clue{&log,        log.find(sign.pattern, sign.except),
                        cause.id,    sign.weight,
                        sign.likely, sign.until != nullptr};
        if (clue.sighting && !(sign.until && comes_after(*sign.until, clue))) clues.push_back(clue);
      }
    }
  }
  std::erase_if(clues, was_survived);
  std::ranges::stable_sort(clues, {}, &Clue::rank);
  return clues;
}

std::optional<Clue> first_of(const LogReader& reader, std::optional<Sighting> Log::*kind) {
  std::optional<Clue> first;
  for (const Log& log : reader.logs()) {
    if (!(log.*kind)) continue;
    const Clue clue{&log, &*(log.*kind)};
    // Ranks that have finished their work often complain of each other's leaving.
    const bool farewell =
        kind == &Log::echo && reader.shows(fact::kFinished) && !reader.shows(fact::kBadExit);
    if (!farewell && !was_survived(clue) && (!first || clue.rank() < first->rank())) first = clue;
  }
  return first;
}

// Whether a clue is better taken for the effect of something else.
bool yields(const Clue& clue, const std::vector<Clue>& all, const std::optional<Clue>& error) {
  if (clue.weight == kQuiet) return false;
  const auto precedes = [&](const Clue& other) {
    return other.order() < clue.order() && !other.outlived();
  };
  if (error && !error->outlived() && error->order() != clue.order()) {
    const bool is_weak = clue.weight > kSecondary || clue.likely;
    if (clue.outlived() || clue.weight == kSymptom || (is_weak && precedes(*error))) return true;
  }
  if (clue.weight == kStop) {
    return std::ranges::any_of(std::array{&fact::kTimeout, &fact::kBadExit}, [&](const Fact* fact) {
      const Sighting* seen = clue.log->find(fact->pattern);
      return seen && precedes({clue.log, seen}) && !contains(seen->latest.text, "CANCELLED AT") &&
             !contains(seen->latest.text, ": Terminated");
    });
  }
  return clue.weight > kSecondary && std::ranges::any_of(all, [&](const Clue& other) {
           return other.weight == kStop && other.log == clue.log && precedes(other);
         });
}

}  // namespace

Diagnosis diagnose(const LogReader& reader) {
  const std::vector<Clue> clues = gather_clues(reader);
  const std::optional<Clue> error = first_of(reader, &Log::error),
                            echo = first_of(reader, &Log::echo);
  Diagnosis diagnosis;
  std::set<std::string_view> causes;
  std::set<int64_t> lines;
  bool explained = false;
  for (const Clue& clue : clues) {
    if (causes.contains(clue.cause) || yields(clue, clues, error)) continue;
    causes.insert(clue.cause);
    if (!lines.insert(clue.order()).second) continue;
    if (!explained || clue.weight == kQuiet || (clue.weight == kDirect && !clue.outlived())) {
      diagnosis.findings.push_back(clue.finding());
    } else if (!clue.is_phase) {
      diagnosis.follows.push_back(clue.line());
    }
    explained |= clue.weight != kQuiet;
  }
  if (!explained && (error || echo)) {
    diagnosis.only_echoes = !error || (error->outlived() && echo && !echo->outlived());
    const Clue& first = diagnosis.only_echoes ? *echo : *error;
    diagnosis.unknown = first.line();
    lines.insert(first.order());
  }
  if (echo && !lines.contains(echo->order())) diagnosis.follows.push_back(echo->line());
  return diagnosis;
}

std::vector<Finding> degradations(const LogReader& reader) {
  std::vector<Finding> findings;
  for (const Clue& clue : gather_clues(reader)) {
    if (clue.weight == kQuiet && std::ranges::count(findings, clue.cause, &Finding::cause) == 0)
      findings.push_back(clue.finding());
  }
  return findings;
}

std::string Diagnosis::text() const {
  if (healthy()) return "no known cause, and no error";
  std::vector<std::string> parts;
  if (unknown) {
    parts.push_back(fmt::format(
        "no known cause\n  the first error: {}: {}{}", unknown->place(), unknown->text,
        only_echoes ? "\n  Such an error usually follows another's. Look at the ranks and nodes "
                      "that did not print it."
                    : ""));
  }
  for (const Finding& finding : findings)
    parts.push_back((parts.empty() ? "root cause: " : "also: ") + finding.paragraph());
  if (!follows.empty()) parts.emplace_back("these only follow from it:");
  for (const LogLine& line : follows)
    parts.back() += fmt::format("\n  {}: {}", line.place(), line.text);
  return join(parts, "\n");
}

Json to_json(const Diagnosis& diagnosis) {
  Json json = {{"findings", Json::array()}, {"follows", Json::array()}};
  for (const Finding& finding : diagnosis.findings) json["findings"].push_back(to_json(finding));
  for (const LogLine& line : diagnosis.follows) json["follows"].push_back(to_json(line));
  if (diagnosis.unknown) json["first_error"] = to_json(*diagnosis.unknown);
  return json;
}

}  // namespace megalith
