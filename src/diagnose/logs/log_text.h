// Strips from a log line what terminals, web pages and launchers have added to it.
#pragma once

#include <string>
#include <string_view>

namespace megalith {

// Removes colours, NUL bytes and byte-order marks, and converts HTML entities and typographic
// spaces and quotes to ASCII. Returns `line` itself if nothing changed, or else a view of `room`.
std::string_view plain_text(std::string_view line, std::string& room);

// Converts the --json record of a warning or an error to its text form, in `room`. Any other line
// is returned unchanged.
std::string_view record_as_line(std::string_view line, std::string& room);

// The cause of the error of ours that a line is, or "". Only what starts the message counts, since
// the rest may quote a file's name.
std::string own_cause_of(std::string_view line);

// For display: removes launcher prefixes and leftover colour codes, and trims a long line to the
// part around `focus`.
std::string bare_text(std::string_view line, size_t focus);

}  // namespace megalith
