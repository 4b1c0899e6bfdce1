#include "diagnose/logs/log_reader.h"

#include <re2/re2.h>
#include <re2/set.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "diagnose/catalogue.h"
#include "diagnose/logs/log_text.h"
#include "io/text_stream.h"

namespace megalith {
namespace {

constexpr size_t kMostKept = 2048;  // Of a line.

// All the patterns as one automaton, which takes each byte once however many there are.
class Patterns {
 public:
  struct Entry {
    std::string text;
    bool varies = false;
    int except = -1;
    bool follows = false;        // It indicates a cause that any other error may have led to.
    std::string_view own_cause;  // If it is our own error line.
  };

  static const Patterns& all() {
    static const Patterns patterns;
    return patterns;
  }

  int number(std::string_view text, std::string_view except = {}) const {
    return numbers_.at({std::string(text), std::string(except)});
  }
  const Entry& operator[](int number) const { return entries_[number]; }

  void match(std::string_view line, std::vector<int>& numbers) const {
    set_.Match({line.data(), line.size()}, &numbers);
  }

  // The text that a pattern, or its group, matches in a line. Without a match, an empty view at the
  // line's start.
  std::string_view locate(int number, std::string_view line) const {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<RE2>& regex = singles_[number];
    if (!regex) regex = std::make_unique<RE2>(entries_[number].text, options());
    std::array<re2::StringPiece, 2> groups;
    const int wanted = entries_[number].varies ? 1 : 0;
    regex->Match({line.data(), line.size()}, 0, line.size(), RE2::UNANCHORED, groups.data(),
                 wanted + 1);
    const re2::StringPiece found = groups[wanted];
    return found.data() ? std::string_view(found.data(), found.size()) : line.substr(0, 0);
  }

  int progress = 0, error = 0, echo = 0, harmless = 0, crash = 0, stop = 0;

 private:
  static RE2::Options options() {
    RE2::Options options(RE2::Latin1);
    options.set_max_mem(48 << 20);
    return options;
  }

  Patterns() {
    progress = add(fact::kProgress), error = add(fact::kError);
    echo = add(fact::kEcho), harmless = add(fact::kHarmless), crash = add(fact::kReportedCrash);
    stop = add(fact::kToldToStop);
    for (const Fact* fact : {&fact::kFinished, &fact::kBadExit, &fact::kExited, &fact::kTimeout})
      add(*fact);
    for (const Cause& cause : catalogue()) {
      const int own = add({own_pattern(cause.id)});
      entries_[own].own_cause = cause.id;
      for (const Signature& signature : cause.signatures) {
        const int number = add({signature.pattern}, signature.except);
        entries_[number].follows |= signature.weight > Precedence::kSecondary && !signature.at_end;
        for (const auto& facts : {signature.with, signature.unless, {signature.until}}) {
          for (const Fact* fact : facts) {
            if (fact) add(*fact);
          }
        }
      }
    }
    MEGALITH_CHECK(set_.Compile());
  }

  int add(const Fact& fact, std::string_view except = {}) {
    const int veto = except.empty() ? -1 : add({except});
    const auto [place, is_new] = numbers_.try_emplace(
        {std::string(fact.pattern), std::string(except)}, int(entries_.size()));
    if (is_new) {
      entries_.push_back({std::string(fact.pattern), fact.varies, veto});
      MEGALITH_CHECK(set_.Add(entries_.back().text, nullptr) == place->second);
    }
    return place->second;
  }

  RE2::Set set_{options(), RE2::UNANCHORED};
  std::vector<Entry> entries_;
  std::map<std::pair<std::string, std::string>, int> numbers_;
  mutable std::mutex mutex_;
  mutable std::map<int, std::unique_ptr<RE2>> singles_;  // Compiled on first use.
};

}  // namespace

std::string own_pattern(std::string_view cause) {
  return fmt::format(R"(\berror \[{}\]: )", cause);
}

const PatternMatches* Log::find(std::string_view pattern, std::string_view except) const {
  const auto found = matches_by_pattern.find(Patterns::all().number(pattern, except));
  return found == matches_by_pattern.end() ? nullptr : &found->second;
}

const PatternMatches* Log::find_at_end(std::string_view pattern, std::string_view except) const {
  const Patterns& patterns = Patterns::all();
  const int number = patterns.number(pattern, except);
  const auto matches = [&](int each) { return std::ranges::count(last_matches, each) > 0; };
  return matches(number) && !matches(patterns[number].except) ? &last : nullptr;
}

LogLine Log::line_at(const PatternMatches::Mark& mark) const {
  const size_t focus = Patterns::all().locate(mark.pattern, mark.text).data() - mark.text.data();
  return {name, mark.line, bare_text(mark.text, focus)};
}

bool LogReader::shows(const Fact& fact) const {
  if (!fact.varies)
    return std::ranges::any_of(logs_, [&](const Log& log) { return log.find(fact.pattern); });
  const auto found = captured_.find(Patterns::all().number(fact.pattern));
  return found != captured_.end() && found->second.varied;
}

// A carriage return ends a line as a line feed does, but lines are numbered as in an editor.
void LogReader::feed(Log& log, std::string_view bytes) {
  constexpr size_t kLongest = 1 << 20;
  while (!bytes.empty()) {
    const size_t end = bytes.find('\n');
    std::string_view line = bytes.substr(0, end);
    if (end == std::string_view::npos || !log.unfinished.empty()) line = log.unfinished += line;
    if (end == std::string_view::npos && line.size() < kLongest && !contains(bytes, "\r")) return;

    for (size_t cut = 0; (cut = line.find('\r')) != line.npos; line.remove_prefix(cut + 1))
      take(log, line.substr(0, cut));
    if (end == std::string_view::npos && line.size() < kLongest) {
      log.unfinished = std::string(line);
      return;
    }
    take(log, line);
    log.unfinished.clear();
    if (end == std::string_view::npos) return;
    ++log.lines;
    bytes.remove_prefix(end + 1);
  }
}

void LogReader::finish(Log& log) {
  if (!log.unfinished.empty()) feed(log, "\n");
  log.unfinished.shrink_to_fit();
}

void LogReader::read(const fs::path& path) {
  TextStream stream(path == "-" ? "/dev/stdin" : path, TextStream::Zeros::kAllowed);
  Log& log = open(path == "-" ? "(standard input)" : path.string());
  try {
    for (std::string text; stream.read(text); text.clear()) feed(log, text);
  } catch (const Error& error) {
    if (log.lines == 0) throw;
    warn_of("not-checked", "only {} lines were read: {}", log.lines, error.what());
  }
  finish(log);
}

void LogReader::take(Log& log, std::string_view piece) {
  const std::string_view line = record_as_line(plain_text(piece, room_), room_);
  if (line.empty()) return;
  const Patterns& patterns = Patterns::all();
  ++order_;
  patterns.match(line, matches_);
  std::erase_if(matches_, [&](int pattern) {
    const std::string_view cause = patterns[pattern].own_cause;
    return !cause.empty() && cause != own_cause_of(line);
  });
  const auto matches = [&](int pattern) { return std::ranges::count(matches_, pattern) > 0; };
  bool follows = matches(patterns.echo);
  for (const int pattern : matches_) {
    if (pattern == patterns.harmless || matches(patterns[pattern].except)) continue;
    if (patterns[pattern].varies) compare(pattern, line);
    follows |= patterns[pattern].follows;
    note(log, log.matches_by_pattern[pattern], pattern, line);
  }
  const int kind = matches(patterns.echo) ? patterns.echo : patterns.error;
  if (matches(patterns.progress)) {
    ++log.progress;
    log.told_to_stop = false;
  } else if (matches(patterns.crash)) {
    note(log, log.error ? *log.error : log.error.emplace(), patterns.crash, line);
  } else if (matches(kind) && !matches(patterns.harmless)) {
    std::optional<PatternMatches>& kept = follows ? log.echo : log.error;
    note(log, kept ? *kept : kept.emplace(), kind, line);
  }
  log.told_to_stop |= matches(patterns.stop);
  if (!log.told_to_stop && !trimmed(line).empty()) note_last(log, line);
}

void LogReader::note_last(Log& log, std::string_view line) {
  PatternMatches::Mark& mark = log.last.latest;
  mark.text = line.substr(0, kMostKept), mark.line = log.lines + 1, mark.order = order_;
  log.last.last_order = order_, log.last.last_progress = log.progress;
  log.last_matches = matches_;
}

void LogReader::note(const Log& log, PatternMatches& seen, int pattern, std::string_view line) {
  constexpr size_t kLead = 256;
  const bool is_first = seen.first.order == 0;
  if (is_first || seen.last_progress < log.progress) {
    if (line.size() > kMostKept) {
      const size_t at = Patterns::all().locate(pattern, line).data() - line.data();
      line = line.substr(at - std::min(at, kLead), kMostKept);
    }
    PatternMatches::Mark& mark = seen.latest;
    mark.text = line, mark.pattern = pattern, mark.line = log.lines + 1, mark.order = order_;
    if (is_first) seen.first = mark, ++news_;
  }
  seen.last_order = order_, seen.last_progress = log.progress;
}

void LogReader::compare(int pattern, std::string_view line) {
  constexpr size_t kMostCompared = 4096;
  Captured& kept = captured_[pattern];
  // Extracting a group is slow, and in a long log most matches repeat the previous one.
  if (kept.varied ||
      (!kept.text.empty() && contains(line, kept.text) && !std::isalnum(uint8_t(kept.text.back()))))
    return;
  const std::string_view text = Patterns::all().locate(pattern, line).substr(0, kMostCompared);
  kept.varied = !kept.text.empty() && kept.text != text;
  kept.text = text;
  news_ += kept.varied;
}

}  // namespace megalith
