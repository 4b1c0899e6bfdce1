#include "eval/multiple_choice.h"

#include <re2/re2.h>

#include "base/log.h"
#include "base/strings.h"

namespace megalith {
namespace {

// The ways to name a choice.
enum AnswerStyle { kLabel, kText, kFromZero, kFromOne, kStyles };
constexpr const char* kStyleWords[] = {"a choice's label", "a choice's text",
                                       "a choice's number from 0", "a choice's number from 1"};
constexpr std::string_view kAnswerFields =
    "answerKey answer_index answer_idx answer label gold correct_answer correct target";

struct WrittenAnswer {
  std::string text;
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

// The columns PREFIX + LABEL, such as "A", "Option B" or "choice3".
struct ChoiceColumns {
  std::string prefix;
  Values labels;
};

std::optional<ChoiceColumns> choice_columns(const Values& names) {
  static const RE2 kFirst("(?i)((?:option|choice|op|ending|sol)[ _-]?|)([a01])");
  std::optional<ChoiceColumns> best;
  for (const std::string& name : names) {
    ChoiceColumns columns;
    std::string first;
    if (!RE2::FullMatch(name, kFirst, &columns.prefix, &first)) continue;
    const std::optional<int64_t> number = parse_integer(first);
    if (number && columns.prefix.empty()) continue;
    const auto label = [&](int i) {
      return number ? std::to_string(*number + i) : std::string(1, char('A' + i));
    };
    const auto is_there = [&](int i) { return has_name(names, columns.prefix + label(i)); };
    // A missing column is kept as an empty choice, so that those after it are not dropped.
    for (int i = 0; i < 26 && (is_there(i) || is_there(i + 1)); ++i)
      columns.labels.push_back(label(i));
    if (columns.labels.size() > (best ? best->labels.size() : 1)) best = columns;
  }
  return best;
}

// Returns their labels.
Values read_choices(const Fields& row, Question& question) {
  if (!row.has_value("choices") && !row.has_value("options") && !row.has_value("endings")) {
    const std::optional<ChoiceColumns> columns = choice_columns(row.keys());
    if (!columns) {
      refuse(
          "there are no choices among [{:.300}]; give a list in \"choices\", or a header line that "
          "names the columns question, A, B and so on, and answer",
          join(row.keys(), ", "));
    }
    question.is_unfinished = lower_case(columns->prefix).starts_with("ending");
    for (const std::string& label : columns->labels) {
      const std::string name = columns->prefix + label;
      question.choices.push_back(row.has_value(name) ? text_in(name, row.peek(name)) : "");
    }
    while (question.choices.size() > 2 && question.choices.back().empty())
      question.choices.pop_back();
    return columns->labels;
  }
  Values labels;
  for (char letter = 'A'; letter <= 'Z'; ++letter) labels.emplace_back(1, letter);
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
  labels = parts.keys();
  while (!labels.empty() && !parts.has_value(labels.back())) labels.pop_back();
  for (const std::string& label : labels)
    question.choices.push_back(parts.has_value(label) ? text_in(name, parts.peek(label)) : "");
  return labels;
}

// Fills `question`, except for its right choice.
WrittenAnswer read_row(const Fields& row, const ExampleRules& rules, Question& question) {
  const Values labels = read_choices(row, question);
  const Values& choices = question.choices;
  if (choices.size() < 2 || choices.size() > 26)
    refuse("a question needs from 2 to 26 choices; mend or remove the row");
  for (size_t i = 0; i < choices.size(); ++i) {
    if (trimmed(choices[i]).empty())
      refuse("choice {:.20} is empty; mend or remove the row",
             i < labels.size() ? labels[i] : std::to_string(i + 1));
  }

  const std::string key = first_field(row, rules.prompt_key,
                                      "question question_stem prompt query ctx input context text");
  for (const char* name : {"passage", "article", "context"}) {
    if (name != key && row.has_value(name)) question.text += text_in(name, row.peek(name)) + "\n\n";
  }
  question.text += text_in(key, row.peek(key));

  const std::string answer_key = first_field(row, rules.completion_key, kAnswerFields);
  WrittenAnswer answer{std::string(trimmed(text_in(answer_key, row.peek(answer_key))))};
  const std::optional<int64_t> number = parse_integer(answer.text);
  for (size_t i = choices.size(); i-- > 0;) {
    if (i < labels.size() && same_name(labels[i], answer.text)) answer.meant[kLabel] = i;
    if (trimmed(choices[i]) == answer.text) answer.meant[kText] = i;
    if (number == i) answer.meant[kFromZero] = i;
    if (number == i + 1) answer.meant[kFromOne] = i;
  }
  return answer;
}

AnswerStyle choose_style(std::span<const EvalRow> rows, std::span<const WrittenAnswer> all) {
  std::vector<AnswerStyle> left{kLabel, kText, kFromZero, kFromOne};
  for (size_t i = 0; i < all.size(); ++i) {
    const AnswerStyle was = left[0];
    std::erase_if(left, [&](AnswerStyle style) { return !all[i].meant[style]; });
    if (!left.empty()) continue;
    refuse("{}: the answer \"{:.60}\" is not {}; mend or remove the row", rows[i].place,
           all[i].text,
           i == 0 ? "the label, text or number of a choice"
                  : fmt::format("{}, as those before it are", kStyleWords[was]));
  }
  // Data sets count from 0, unless their own labels say otherwise.
  if (left[0] == kLabel) std::erase_if(left, [](AnswerStyle style) { return style >= kFromZero; });
  if (left == std::vector{kFromZero, kFromOne}) {
    warn_of("doubtful-setting",
            "{}: the answers could count from 0 or from 1, and are read from 0; write them as "
            "letters to be sure",
            rows[0].place);
    return kFromZero;
  }
  for (size_t i = 0; i < all.size(); ++i) {
    for (const AnswerStyle other : left) {
      if (all[i].meant[left[0]] == all[i].meant[other]) continue;
      refuse("{}: the answer \"{:.60}\" could be {} or {}; write the answers as {}", rows[i].place,
             all[i].text, kStyleWords[left[0]], kStyleWords[other],
             left[0] == kLabel ? "numbers from 0" : "letters");
    }
  }
  return left[0];
}

}  // namespace

bool has_choices(const Values& names) {
  const auto has = [&](const std::string& name) { return has_name(names, name); };
  if (has("choices") || has("options") || has("endings")) return true;
  const std::optional<ChoiceColumns> columns = choice_columns(names);
  return columns && (!columns->prefix.empty() || std::ranges::any_of(words_of(kAnswerFields), has));
}

void find_right_choices(std::span<EvalRow> rows, const ExampleRules& rules) {
  if (rows.empty()) return;
  std::vector<WrittenAnswer> answers;
  for (const EvalRow& row : rows) {
    Question question;
    answers.push_back(row.reading(
        rules, [&](const Fields& fields) { return read_row(fields, rules, question); }));
  }
  const AnswerStyle style = choose_style(rows, answers);
  info("each answer is {}", kStyleWords[style]);
  for (size_t i = 0; i < rows.size(); ++i) rows[i].right_choice = answers[i].meant[style].value();
}

Question read_question(const EvalRow& row, const ExampleRules& rules) {
  Question question{.right = row.right_choice};
  row.reading(rules, [&](const Fields& fields) { return read_row(fields, rules, question); });
  return question;
}

}  // namespace megalith
