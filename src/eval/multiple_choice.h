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

// All the rows name their right choice in one way: by its label, its text or its number.
std::vector<Question> read_questions(std::span<const EvalRow> rows, const ExampleRules& rules);

}  // namespace megalith
