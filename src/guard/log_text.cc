#include "guard/log_text.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>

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
    {"\\_", "_"}};

constexpr std::array<bool, 256> kMayStart = [] {
  std::array<bool, 256> table{};
  for (const auto& [from, to] : kRespellings) table[uint8_t(from[0])] = true;
  table[kEscape] = true;
  return table;
}();

bool may_start(char c) { return kMayStart[uint8_t(c)]; }

// Of the escape sequence that `text` begins with: ESC [ parameters letter, or ESC and one more.
size_t escape_length(std::string_view text) {
  if (!text.starts_with("\x1b[")) return std::min<size_t>(2, text.size());
  size_t end = 2;
  while (end < text.size() && text[end] >= ' ' && text[end] < '@') ++end;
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
