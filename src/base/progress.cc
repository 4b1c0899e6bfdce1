#include "base/progress.h"

#include <algorithm>

#include "base/log.h"
#include "base/strings.h"

namespace megalith {

Progress::Progress(std::string label, int64_t total, Options options)
    : label_(std::move(label)), total_(total), options_(options) {}

Progress::~Progress() { set_status_line(""); }

void Progress::update(int64_t done, std::string_view note) {
  const bool terminal = log_is_terminal();
  if (!terminal && options_.terminal_only) return;
  const double now = clock_.seconds();
  if (now - shown_at_ < (terminal ? 0.1 : 5.0)) return;
  shown_at_ = now;

  const auto amount = options_.bytes ? human_bytes : human_count;
  std::string line = label_ + " ";
  if (terminal && total_ > 0) {
    constexpr int64_t kWidth = 20;
    const int64_t filled = std::clamp<int64_t>(kWidth * done / total_, 0, kWidth);
    line += fmt::format("[{:<{}}] ", std::string(filled, '#'), kWidth);
  }
  line += amount(done);
  if (total_ > 0) line += " of " + amount(total_);
  if (total_ >= done && done > options_.start) {
    const double left = now * double(total_ - done) / double(done - options_.start);
    line += fmt::format(", {} left", human_seconds(left));
  }
  if (!note.empty()) line += fmt::format(", {}", note);
  if (terminal) {
    set_status_line(line);
  } else {
    log_line(line);
  }
}

}  // namespace megalith
