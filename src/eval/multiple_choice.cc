#include "eval/multiple_choice.h"

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

// The ways to name a choice.
enum AnswerStyle { kLabel, kText, kFromZero, kFromOne, kStyles };
constexpr const char* kStyleWords[] = {"a choice's label", "a choice's text",
                                       "a choice's number from 0", "a choice's number from 1"};

struct WrittenQuestion {
  Question question;
  std::string answer;
  bool is_number = false;                            // In JSON.
  std::array<std::optional<size_t>, kStyles> meant;  // The choice that it is in each style.
};

std::string first_field(const Fields& row, const std::string& named, std::string_view usual) {
  for (const std::string& name : named.empty() ? words_of(usual) : Values{named}) {
    if (row.has_value(name)) return name;
  }
  refuse(
      "there is no value for any of [{}] among [{:.300}]; name the fields with --prompt-key and "
      "--completion-key",
      named.empty() ? usual : named, join(row.names(), ", "));
}

Values texts_in(const std::string& name, const jinja::Value& value) {
  Values texts;
  for (const jinja::Value& item : list_in(name, value, "a list of texts").elements())
    texts.push_back(text_in(name, item));
  return texts;
}

// Returns their labels.
Values read_choices(const Fields& row, Question& question) {
  Values labels;
  for (char letter = 'A'; letter <= 'Z'; ++letter) labels.emplace_back(1, letter);
  if (!row.has_value("choices") && !row.has_value("options") && !row.has_value("endings")) {
    std::erase_if(labels, [&](const std::string& label) { return !row.has_value(label); });
    for (const std::string& label : labels)
      question.choices.push_back(text_in(label, row.peek(label)));
    return labels;
  }
  const std::string name = first_field(row, "", "choices options endings");
  question.is_unfinished = name == "endings";
  const jinja::Value given = decoded_cell(row.peek(name));
  if (!given.as_dict()) {
    question.choices = texts_in(name, given);
    return labels;
  }
  const Fields parts(given, {});
  if (parts.has_value("text")) {
    question.choices = texts_in(name, parts.peek("text"));
    return parts.has_value("label") ? texts_in(name, parts.peek("label")) : labels;
  }
  for (const std::string& label : parts.names(/*with_empty=*/false))
    question.choices.push_back(text_in(name, parts.peek(label)));
  return parts.names(/*with_empty=*/false);
}

WrittenQuestion read_question(const Fields& row, const ExampleRules& rules) {
  WrittenQuestion written;
  Question& question = written.question;
  const Values labels = read_choices(row, question);
  const Values& choices = question.choices;
  if (choices.size() < 2 || choices.size() > 26 ||
      std::ranges::any_of(choices,
                          [](const std::string& choice) { return trimmed(choice).empty(); }))
    refuse("a question needs from 2 to 26 choices, none of them empty; mend or remove the row");

  const std::string key = first_field(row, rules.prompt_key,
                                      "question question_stem prompt query ctx input context text");
  for (const char* name : {"passage", "article", "context"}) {
    if (name != key && row.has_value(name)) question.text += text_in(name, row.peek(name)) + "\n\n";
  }
  question.text += text_in(key, row.peek(key));

  const std::string answer_key =
      first_field(row, rules.completion_key,
                  "answerKey answer_index answer_idx answer label gold correct_answer target");
  written.answer = trimmed(text_in(answer_key, row.peek(answer_key)));
  written.is_number = row.peek(answer_key).is_number();
  const std::optional<int64_t> number = parse_integer(written.answer);
  for (size_t i = choices.size(); i-- > 0;) {
    if (i < labels.size() && same_name(labels[i], written.answer)) written.meant[kLabel] = i;
    if (trimmed(choices[i]) == written.answer) written.meant[kText] = i;
    if (number == i) written.meant[kFromZero] = i;
    if (number == i + 1) written.meant[kFromOne] = i;
  }
  return written;
}

AnswerStyle choose_style(std::span<const EvalRow> rows, std::span<const WrittenQuestion> all) {
  std::vector<AnswerStyle> left{kLabel, kText, kFromZero, kFromOne};
  for (size_t i = 0; i < all.size(); ++i) {
    const AnswerStyle was = left[0];
    std::erase_if(left, [&](AnswerStyle style) { return !all[i].meant[style]; });
    if (!left.empty()) continue;
    refuse("{}: the answer \"{:.60}\" is not {}; mend or remove the row", rows[i].place,
           all[i].answer,
           i == 0 ? "the label, text or number of a choice"
                  : fmt::format("{}, as those before it are", kStyleWords[was]));
  }
  // Data sets count from 0, unless their own labels say otherwise.
  if (std::ranges::count(left, kFromZero) > 0) std::erase(left, kFromOne);
  if (left[0] == kLabel && left.back() >= kFromZero) left.pop_back();
  if (left.back() == kFromZero && all[0].is_number) return kFromZero;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].meant[left.front()] == all[i].meant[left.back()]) continue;
    refuse(
        "{}: the answer \"{:.60}\" could be {} or {}; write the answers in only one of those ways",
        rows[i].place, all[i].answer, kStyleWords[left.front()], kStyleWords[left.back()]);
  }
  return left[0];
}

}  // namespace

bool has_choices(const Values& names) {
  return has_name(names, "choices") || has_name(names, "options") || has_name(names, "endings") ||
         (has_name(names, "A") && has_name(names, "B") && has_name(names, "answer"));
}

std::vector<Question> read_questions(std::span<const EvalRow> rows, const ExampleRules& rules) {
  std::vector<WrittenQuestion> all;
  for (const EvalRow& row : rows)
    all.push_back(
        row.reading(rules, [&](const Fields& fields) { return read_question(fields, rules); }));
  const AnswerStyle style = choose_style(rows, all);
  info("each answer is {}", kStyleWords[style]);
  std::vector<Question> questions;
  for (WrittenQuestion& written : all)
    questions.emplace_back(std::move(written.question)).right = written.meant[style].value();
  return questions;
}

}  // namespace megalith
