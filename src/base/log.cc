#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <mutex>
#include <random>

#include "base/error.h"
#include "base/os/interrupt.h"
#include "base/strings.h"

namespace megalith {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

std::mutex log_mutex;
std::string status_line;
std::vector<std::string> warnings;
std::atomic<bool> keeps_quiet, writes_json;

// In pieces that a pipe with any room takes whole. False, with errno set, if some is not written.
bool write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    errno = EAGAIN;
    const ssize_t count =
        can_write(fd) ? write(fd, text.data(), std::min<size_t>(text.size(), PIPE_BUF)) : -1;
    if (count < 0 && errno != EINTR) return false;
    text.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

// A log that cannot be written is no reason to lose a run, so errors are ignored here.
void write_above_status(std::string_view text) {
  write_all(STDERR_FILENO, fmt::format("{}{}", text, status_line));
}

// Stands for a line break of our own. It is drawn anew in each process, so that no file can hold
// it.
const std::string& own_break() {
  static const std::string mark = [] {
    std::random_device random;
    return fmt::format("\x1e{:08x}{:08x}", random(), random());
  }();
  return mark;
}

std::string as_shown(std::string_view message) {
  std::string text;
  for (size_t end = 0; (end = message.find(own_break())) != message.npos;) {
    text += on_one_line(std::string(message.substr(0, end))) + "\n";
    message.remove_prefix(end + own_break().size());
    if (!message.starts_with(own_break())) text += "  ";
  }
  return text + on_one_line(std::string(message));
}

// What is shown is valid UTF-8, with no control character but the line feed.
std::string json_text(std::string_view text) {
  if (text.empty()) return "null";
  std::string json = "\"";
  for (const char c : as_shown(text)) {
    if (c == '"' || c == '\\' || c == '\n') json += '\\';
    json += c == '\n' ? 'n' : c;
  }
  return json + '"';
}

// Each line is written by itself, so that those of other ranks on the same pipe fall between.
void write_message(std::string_view message, std::string_view record = {}) {
  const std::string text = as_shown(message);
  const std::lock_guard lock(log_mutex);
  write_all(STDERR_FILENO, fmt::format("{}{}\n", status_line.empty() ? "" : kEraseLine, text));
  write_above_status(record);
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

bool log_is_terminal() {
  static const bool terminal = isatty(STDERR_FILENO) == 1;
  return terminal;
}

void log_line(std::string_view line) {
  if (keeps_quiet) return;
  // It may begin with a file's name, and scripts know the other messages by their beginnings.
  // `doctor` finds an error anywhere in a line, since launchers put their own text before it.
  const bool misleads = line.starts_with("error") || line.starts_with("warning") ||
                        line.starts_with('{') || contains(line, "error [");
  write_message(fmt::format("{}{}", misleads ? "note: " : "", line));
}

std::string in_lines(std::string_view text) { return join(split(text, '\n'), own_break()); }

void set_log_quiet(bool quiet) { keeps_quiet = quiet; }
bool log_is_quiet() { return keeps_quiet; }
void set_log_json(bool json) { writes_json = json; }

void log_warning(std::string_view kind, std::string_view message) {
  constexpr size_t kMostKept = 100;
  const std::string record = fmt::format(R"({}warning","kind":{},"message":{}}})", kRecordStart,
                                         json_text(kind), json_text(message));
  // Also when quiet: a rank leaves it to its supervisor to print what both find in the flags.
  if (const std::lock_guard lock(log_mutex); warnings.size() < kMostKept)
    warnings.push_back(record);
  if (!keeps_quiet)
    write_message(fmt::format("warning: {}", message), writes_json ? record + "\n" : "");
}

std::vector<std::string> warning_records() {
  const std::lock_guard lock(log_mutex);
  return warnings;
}

std::string error_record(std::string_view cause, std::string_view message, int status,
                         std::optional<int> rank) {
  if (!writes_json) return "";
  return fmt::format(R"({}error","kind":{},"message":{},"status":{},"rank":{}}})", kRecordStart,
                     json_text(cause), json_text(message), status,
                     rank ? std::to_string(*rank) : "null") +
         "\n";
}

void log_error(std::string_view cause, std::string_view message, int status,
               std::optional<int> rank) {
  set_status_line("");
  write_message(
      fmt::format("error{}: {}", cause.empty() ? "" : fmt::format(" [{}]", cause), message),
      error_record(cause, message, status, rank));
}

void set_status_line(std::string line) {
  if (!log_is_terminal() || keeps_quiet) return;
  line = on_one_line(line).substr(0, terminal_columns() - 1);  // A wrapped line cannot be redrawn.
  line.resize(whole_characters(line));
  const std::lock_guard lock(log_mutex);
  if (line == status_line) return;
  status_line = std::move(line);
  write_above_status(kEraseLine);
}

void print_result(std::string_view text) {
  if (keeps_quiet) return;
  static const bool terminal = isatty(STDOUT_FILENO) == 1;
  const std::string out = terminal ? printable(text) : std::string(text);
  if (terminal) set_status_line("");
  if (!write_all(STDOUT_FILENO, out))
    fail("cannot write to standard output: {}", std::strerror(errno));
}

}  // namespace megalith
