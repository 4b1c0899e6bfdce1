// Reads a row of preferences: a prompt with a chosen and a rejected answer, as TRL and ShareGPT
// write it. Errors from here do not name the file or the line.
#pragma once

#include <array>

#include "data/examples/forms/row_forms.h"

namespace megalith {

// Returns the chosen example, then the rejected one. What they share at the start never counts.
std::array<WrittenExample, 2> read_preference(Fields& row, const ExampleRules& rules);

}  // namespace megalith
