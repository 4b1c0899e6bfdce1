#include "eval/likelihood.h"

#include "base/log.h"
#include "base/strings.h"
#include "data/examples/forms/preferences.h"
#include "eval/multiple_choice.h"

namespace megalith {
namespace {

// One text to score. A template that rewrites earlier turns makes several sequences of it.
struct Candidate {
  std::vector<Example> sequences;
  double log_likelihood = 0;
  double loss = 0, weight = 0;  // Sums, with the tokens' weights.
  int64_t tokens = 0;
};
using Candidates = std::vector<Candidate>;  // Those of one row.

// Plain text that is past the context is cut into windows, each of which starts afresh.
void cut_into_windows(std::vector<Example>& sequences, int64_t context) {
  if (sequences.size() != 1 || !sequences[0].divisible || context < 2) return;
  const Example whole = std::exchange(sequences, {})[0];
  for (int64_t first = 0; first < whole.input_length(); first += context - 1) {
    const int64_t end = std::min(first + context, std::ssize(whole.ids));
    sequences.push_back({{{whole.ids.begin() + first, whole.ids.begin() + end},
                          {whole.weights.begin() + first, whole.weights.begin() + end}}});
  }
}

bool can_score(const ScoredModel& model, const Candidate& candidate) {
  int64_t counted = 0;
  for (const Example& sequence : candidate.sequences) {
    if (!sequence.labels.empty())
      refuse("its labels differ from its ids, so it has no likelihood; leave --scores-file out");
    if (!sequence.ids.empty() &&
        std::ranges::max(sequence.ids) >= model.checkpoint.config().spec.vocab)
      refuse("it has a token past the model's vocabulary; use the model's own tokenizer");
    if (std::ssize(sequence.ids) > model.context) return false;
    counted += sequence.counted();
  }
  return counted > 0;
}

// Scores the candidates that `read` makes of each row. A row that cannot be scored gets none.
std::vector<Candidates> score_rows(const ScoredModel& model, std::span<const EvalRow> rows,
                                   const std::function<Candidates(size_t, Fields&)>& read) {
  std::vector<Candidates> all;
  for (const EvalRow& row : rows) {
    all.push_back(row.reading(model.config.data.examples, [&](Fields& fields) {
      Candidates own = read(all.size(), fields);
      const auto fits = [&](const Candidate& each) { return can_score(model, each); };
      return std::ranges::all_of(own, fits) ? own : Candidates();
    }));
  }
  std::vector<std::pair<Candidate*, const Example*>> work;
  int64_t longest = 0;
  for (Candidates& own : all) {
    for (Candidate& candidate : own) {
      for (const Example& sequence : candidate.sequences) {
        if (sequence.counted() > 0) work.emplace_back(&candidate, &sequence);
        longest = std::max(longest, std::ssize(sequence.ids));
      }
    }
  }
  const auto start = [&](int64_t index, Request& request) {
    const Example& sequence = *work[index].second;
    const auto first = std::find_if(sequence.weights.begin() + 1, sequence.weights.end(),
                                    [](float weight) { return weight != 0; });
    request = {.ids = sequence.ids,
               .sampling = {.temperature = 0},
               .step = [](int32_t, ConstTensor) { return false; },
               .top = 1,
               .first_scored = first - sequence.weights.begin()};
  };
  const auto done = [&](int64_t index, const Request& request) {
    const auto [candidate, sequence] = work[index];
    for (int64_t t = request.first_scored; t < std::ssize(sequence->ids); ++t) {
      const double value = request.log_probs[t - request.first_scored].value,
                   weight = sequence->weights[t];
      if (weight == 0) continue;
      candidate->log_likelihood += value;
      candidate->loss -= weight * value;
      candidate->weight += weight;
      ++candidate->tokens;
    }
  };
  if (!work.empty()) model.run(std::ssize(work), longest, start, done);
  return all;
}

// `describe` gives a scored row its fields, and returns its right candidate, which makes the loss.
ModelScores summarise(const ScoredModel& model, std::span<const EvalRow> rows,
                      std::span<const Candidates> all, const Values& averaged,
                      const std::function<size_t(size_t row, OrderedJson& fields)>& describe) {
  ModelScores scores{.model = model.config.load, .averaged = averaged};
  double loss = 0, weight = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    RowScore& score = scores.rows.emplace_back(RowScore{rows[i].place, rows[i].raw.json});
    if (all[i].empty()) continue;
    const Candidate& right = all[i][describe(i, score.fields)];
    loss += right.loss;
    weight += right.weight;
  }
  model.report_long_rows(scores, "shorten them, or raise any --seq-length");
  scores.totals = {{"loss", loss / weight},
                   {"perplexity", std::exp(loss / weight)},
                   {"tokens", std::llround(weight)}};
  return scores;
}

// As in lm-eval, a space parts a plain question from its answer, and no end token is scored.
Example with_answer(const ScoredModel& model, const std::string& question,
                    const std::string& answer, bool chats) {
  const ExampleEncoder& encoder = model.encoder;
  Example example;
  if (chats) {
    example.ids =
        encoder.encode_prompt({.form = Form::kChat, .chat = {{ChatMessage{"user", question}}}});
    example.weights.resize(example.ids.size());
    model.tokenizer->encode_plain(answer, example.ids);
  } else {
    const std::string start = question.substr(0, question.find_last_not_of(" \t\n") + 1);
    const std::vector<int32_t> prompt = encoder.encode_prompt({Form::kText, start});
    example.ids =
        encoder.encode_prompt({Form::kText, question + (start == question ? " " : "") + answer});
    example.weights.resize(std::ranges::mismatch(prompt, example.ids).in1 - prompt.begin());
  }
  example.weights.resize(example.ids.size(), 1);
  return example;
}

// With its choices listed, a question is answered by a letter.
void show_choices(Question& question) {
  for (char letter = 'A'; std::string & choice : question.choices) {
    const std::string start = fmt::format("{}. ", letter);
    question.text += "\n" + (choice.starts_with(start) ? choice : start + choice);
    choice = letter++;
  }
  question.text += "\nAnswer:";
  question.is_unfinished = false;
}

}  // namespace

ModelScores score_likelihoods(const ScoredModel& model, std::span<const EvalRow> rows) {
  const std::vector<Candidates> all = score_rows(model, rows, [&](size_t, Fields& fields) {
    Candidates own{{model.encoder.encode(
        read_example(fields, model.config.data, model.checkpoint.config().spec.vocab))}};
    cut_into_windows(own[0].sequences, model.context);
    return own;
  });
  return summarise(model, rows, all, {"log_likelihood"}, [&](size_t row, OrderedJson& fields) {
    fields = {{"log_likelihood", all[row][0].log_likelihood}, {"tokens", all[row][0].tokens}};
    return 0;
  });
}

ModelScores score_choices(const ScoredModel& model, std::span<const EvalRow> rows) {
  std::vector<Question> questions;
  for (const EvalRow& row : rows)
    questions.push_back(read_question(row, model.config.data.examples));
  if (model.config.shows_choices) std::ranges::for_each(questions, show_choices);
  const std::vector<Candidates> all = score_rows(model, rows, [&](size_t row, Fields&) {
    const Question& question = questions[row];
    Candidates own;
    for (const std::string& choice : question.choices)
      own.push_back({{with_answer(model, question.text, choice,
                                  model.encoder.chat() && !question.is_unfinished)}});
    if (row == 0)
      info("a question with its right choice: {:.600}",
           model.tokenizer->decode(own[question.right].sequences[0].ids));
    return own;
  });
  return summarise(
      model, rows, all, {"accuracy", "accuracy_norm"}, [&](size_t row, OrderedJson& fields) {
        const Question& question = questions[row];
        std::vector<double> plain, by_character;
        for (size_t i = 0; i < all[row].size(); ++i) {
          plain.push_back(all[row][i].log_likelihood);
          by_character.push_back(plain.back() / double(count_characters(question.choices[i])));
        }
        // A choice that is listed twice is right in both places.
        const auto best = [](const std::vector<double>& values) {
          return std::ranges::max_element(values) - values.begin();
        };
        const auto is_right = [&](int64_t choice) {
          return int(question.choices[choice] == question.choices[question.right]);
        };
        fields = {{"accuracy", is_right(best(plain))},
                  {"accuracy_norm", is_right(best(by_character))},
                  {"choice", best(plain)},
                  {"right_choice", question.right},
                  {"log_likelihoods", plain}};
        return question.right;
      });
}

ModelScores score_preferences(const ScoredModel& model, std::span<const EvalRow> rows) {
  const std::vector<Candidates> all = score_rows(model, rows, [&](size_t, Fields& fields) {
    const auto [chosen, rejected] = read_preference(fields, model.config.data.examples);
    return Candidates{{model.encoder.encode(chosen)}, {model.encoder.encode(rejected)}};
  });
  return summarise(
      model, rows, all, {"accuracy", "accuracy_norm", "margin"},
      [&](size_t row, OrderedJson& fields) {
        const Candidate &chosen = all[row][0], &rejected = all[row][1];
        const double margin = chosen.log_likelihood - rejected.log_likelihood;
        fields = {
            {"accuracy", int(margin > 0)},
            {"accuracy_norm", int(chosen.loss / chosen.weight < rejected.loss / rejected.weight)},
            {"margin", margin},
            {"log_likelihoods", {chosen.log_likelihood, rejected.log_likelihood}}};
        return 0;
      });
}

}  // namespace megalith
