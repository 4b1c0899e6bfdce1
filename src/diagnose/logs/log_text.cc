#include "diagnose/logs/log_text.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

constexpr char kEscape = '\x1b';

constexpr std::pair<std::string_view, std::string_view> kRespellings[] = {
    {"&lt;", "<"},   {"&gt;", ">"},   {"&amp;", "&"},   {"&quot;", "\""}, {"&#34;", "\""},
    {"&#39;", "'"},  {"&#039;", "'"}, {"&#x27;", "'"},  {"&apos;", "'"},  {"&nbsp;", " "},
    {"&#160;", " "}, {"&#x2F;", "/"}, {"\u00a0", " "},  {"\u202f", " "},  {"\u200b", ""},
    {"\u2018", "'"}, {"\u2019", "'"}, {"\u201c", "\""}, {"\u201d", "\""}, {"\u2026", "..."},
    {"\u2013", "-"}, {"\u2212", "-"}, {"\\u003c", "<"}, {"\\u003e", ">"}, {"\\\"", "\""},
    {"\\_", "_"},    {"\ufeff", ""}};

constexpr std::array<bool, 256> kMayStart = [] {
  std::array<bool, 256> table{};
  for (const auto& [from, to] : kRespellings) table[uint8_t(from[0])] = true;
  table[kEscape] = table[0] = true;
  return table;
}();

bool may_start(char c) { return kMayStart[uint8_t(c)]; }

// Of the escape sequence that `text` begins with, by ECMA-48: a colour is "ESC [ 31 m", its end may
// be "ESC ( B", and a title or a link runs from "ESC ]" to BEL or to the next ESC.
size_t escape_length(std::string_view text) {
  if (text.starts_with("\x1b]")) {
    const size_t end = text.find_first_of("\a\x1b", 2);
    return end == text.npos ? 2 : end + (text[end] == '\a');
  }
  const bool has_parameters = text.starts_with("\x1b[");
  size_t end = has_parameters ? 2 : 1;
  while (end < text.size() && text[end] >= ' ' && text[end] < (has_parameters ? '@' : '0')) ++end;
  return std::min(end + 1, text.size());
}

}  // namespace

std::string_view plain_text(std::string_view line, std::string& room) {
  size_t clean = std::ranges::find_if(line, may_start) - line.begin();
  if (clean == line.size()) return line;
  room.clear();
  while (true) {
    room += line.substr(0, clean);
    line.remove_prefix(clean);
    if (line.empty()) return room;
    if (line[0] == kEscape) {
      line.remove_prefix(escape_length(line));
    } else if (line[0] == '\0') {  // A lost write, or UTF-16 that was appended to UTF-8.
      line.remove_prefix(std::min(line.find_first_not_of('\0'), line.size()));
    } else if (line.starts_with("\xe2\x96")) {  // A progress bar, of which there are many.
      line.remove_prefix(std::min<size_t>(3, line.size()));
    } else {
      const auto* found = std::ranges::find_if(
          kRespellings, [&](const auto& pair) { return line.starts_with(pair.first); });
      const bool known = found != std::end(kRespellings);
      room += known ? found->second : line.substr(0, 1);
      line.remove_prefix(known ? found->first.size() : 1);
    }
    clean = std::ranges::find_if(line, may_start) - line.begin();
  }
}

std::string_view record_as_line(std::string_view line, std::string& room) {
  const size_t start = line.find(kRecordStart);
  if (start == line.npos) return line;
  static const RE2 fields(
      R"re((\w+)","kind":(?:null|"([\w-]+)"),"message":"(.*)"(?:,"status":\d+,"rank":\w+)?\})re",
      RE2::Latin1);
  std::string level, kind, message;
  if (!RE2::FullMatch(std::string(line.substr(start + kRecordStart.size())), fields, &level, &kind,
                      &message))
    return line;
  const std::string cause = level == "error" && !kind.empty() ? " [" + kind + "]" : "";
  return room = fmt::format("{}{}{}: {}", line.substr(0, start), level, cause, message);
}

std::string own_cause_of(std::string_view line) {
  // The last two are the result of `train`, as text and as JSON.
  static const RE2 start(
      R"(\b(?:error \[([\w-]+)\]: |error: |warning: |note: |iteration \d+, |iteration":\d))",
      RE2::Latin1);
  std::string cause;
  RE2::PartialMatch({line.data(), line.size()}, start, &cause);
  return cause;
}

std::string bare_text(std::string_view line, size_t focus) {
  constexpr size_t kLongest = 400, kLead = 200;
  // What becomes of ESC in a browser, an editor, syslog or JSON.
  static const RE2 colours(
      "(?:\u241b|\ufffd|\\^\\[|#033|\\\\(?:u001b|x1b|033|e))?\\[[0-9]{1,2}(?:;[0-9]+)*m",
      RE2::Latin1);
  // Ray; srun -l and pdsh; torchrun and PyTorch; mpirun; kubectl and Compose; a quotation.
  static const RE2 prefixes(
      R"(^(?:\s*(?:\([^()]*pid=\d+[^()]*\)|(?:\d+|[a-z][a-z.-]*[-\d][a-z\d.-]*):\s|\[(?:default|rank)\d+\]:)"
      R"(|\[\d+,\d+\]<std\w+>:|\[pod/[^\]]+\]|[\w.-]+-\d+ +\||> ))*\s*)",
      RE2::Latin1);
  const size_t first = line.size() > kLongest && focus > kLead ? focus - kLead : 0;
  std::string text(line.substr(first, kLongest));
  RE2::GlobalReplace(&text, colours, "");
  RE2::Replace(&text, prefixes, "");
  text.resize(whole_characters(text));
  return (first > 0 ? "..." : "") + printable(trimmed(text)) +
         (first + kLongest < line.size() ? "..." : "");
}

}  // namespace megalith
