// Messages go to standard error and results to standard output. Safe from any thread.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace megalith {

// One line on standard error, above the status line. Control characters are made printable.
void log_line(std::string_view line);

// The ranks of a job say the same things, so all but one keep quiet: they drop lines, the status
// line and results, and print only errors.
void set_log_quiet(bool quiet);
bool log_is_quiet();  // Safe in a signal handler.
void log_error(std::string_view cause, std::string_view message);

// The line that a terminal shows last and redraws in place. Empty removes it.
void set_status_line(std::string line);
bool log_is_terminal();

// `text` on standard output, at once. It is made printable for a terminal and exact for a pipe.
void print_result(std::string_view text);

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::vformat(format, fmt::make_format_args(args...)));
}

template <typename... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  log_line("warning: " + fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace megalith
