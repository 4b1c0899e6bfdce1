// Reads multiple-choice questions, in the forms of MMLU, ARC, HellaSwag and spreadsheets.
#pragma once

#include "eval/rows.h"

namespace megalith {

struct Question {
  std::string text;
  bool is_unfinished = false;  // The choices are endings of the text, and not answers to it.
  Values choices;
  size_t right = 0;
};

bool has_choices(const Values& field_names);

// Sets each row's `right_choice`. All must name it in one way: by its label, its text or its
// number. Only a whole file shows which, so this comes before any rows are picked.
void find_right_choices(std::span<EvalRow> rows, const ExampleRules& rules);

Question read_question(const EvalRow& row, const ExampleRules& rules);

}  // namespace megalith
