#include "train/job/dry_run.h"

#include <nlohmann/json.hpp>

#include "base/progress.h"
#include "base/strings.h"
#include "data/examples/packing.h"
#include "data/examples/show.h"
#include "data/prompt_set.h"
#include "io/json.h"

namespace megalith {
namespace {

constexpr std::pair<const char*, int> kQuantiles[] = {
    {"shortest", 0}, {"median", 50}, {"p90", 90}, {"p99", 99}, {"longest", 100}};

struct Report {
  void show(const Example& example, const std::string& source, const Tokenizer* tokenizer) {
    constexpr int32_t kIgnoredLabel = -100;
    const std::string marked = marked_text(example, tokenizer, Detail::kWhole);
    std::vector<int32_t> labels(example.ids.size(), kIgnoredLabel);
    std::vector<float> weights = example.weights;
    weights[0] = 0;
    for (size_t i = 0; i < labels.size(); ++i) {
      if (weights[i] > 0) labels[i] = example.label(i);
    }
    json["examples"].push_back({{"source", source},
                                {"text", marked},
                                {"input_ids", example.ids},
                                {"labels", labels},
                                {"weights", weights}});
    text +=
        fmt::format("\n{}: {} tokens, {} counted\n{}\n", on_one_line(source),
                    human_count(std::ssize(example.ids)), human_count(example.counted()), marked);
  }

  std::string text;
  Json json = {{"examples", Json::array()}};
};

void add_counts(const PackedExamples& packed, const char* split, Report& report) {
  std::vector<int32_t> lengths;
  int64_t tokens = 0, counted = 0;
  for (const ExampleRef& ref : packed.examples().refs) {
    tokens += lengths.emplace_back(ref.input_length + 1);
    counted += ref.counted;
  }
  Json& json = report.json["splits"][split] = {{"examples", lengths.size()},
                                               {"tokens", tokens},
                                               {"counted", counted},
                                               {"rows", packed.rows()},
                                               {"too_long", packed.left_out()}};
  report.text += fmt::format("{}: {}; {} left out as too long\n", split, packed.describe(),
                             human_count(packed.left_out()));
  if (lengths.empty()) return;
  std::ranges::sort(lengths);
  Values words;
  for (const auto& [name, percent] : kQuantiles) {
    const int32_t length = lengths[(lengths.size() - 1) * percent / 100];
    json["lengths"][name] = length;
    words.push_back(fmt::format("{} {}", name, human_count(length)));
  }
  report.text += fmt::format("  tokens in an example: {}\n", join(words, ", "));
}

Example read_window(const Dataset& data, int64_t index, int64_t length) {
  Example window{{std::vector<int32_t>(length + 1), std::vector<float>(length + 1)}};
  std::vector<int32_t> labels(length), unused(length);
  data.read(index, {std::span(window.ids).first(length), labels, unused, unused,
                    std::span(window.weights).subspan(1)});
  window.ids.back() = labels.back();
  return window;
}

// Reading a token file checks each of its ids.
void add_counts(const Job& job, Split split, Report& report) {
  if (job.config.data.mock || job.corpus->samples_per_epoch(split) == 0) return;
  const char* name = kSplitNames[size_t(split)];
  const std::unique_ptr<Dataset> windows = job.corpus->in_order(split);
  Progress progress(fmt::format("reading the {} samples", name), windows->size());
  int64_t counted = 0;
  for (int64_t i = 0; i < windows->size(); progress.update(++i))
    counted += read_window(*windows, i, job.recipe.sequence_length).counted();
  const int64_t rows = job.corpus->samples_per_epoch(split);
  report.json["splits"][name] = {{"counted", counted}, {"rows", rows}};
  report.text += fmt::format("{}: {}, {} counted, in {} of {}\n", name,
                             on_one_line(job.corpus->describe(split)), human_count(counted),
                             count_of(rows, "sample"), job.recipe.sequence_length);
}

// GRPO counts no token of a prompt.
std::string prompts_report(const Job& job, bool as_json) {
  Report report;
  for (size_t k = 0;
       const Dataset* data : {job.train.get(), job.validation.get(), job.test.get()}) {
    const char* split = kSplitNames[k++];
    if (!data) continue;
    const auto& prompts = static_cast<const PromptSet&>(*data);
    report.json["splits"][split] = {{"examples", prompts.rows().size()}};
    report.text += fmt::format("{}: {}\n", split, prompts.describe());
  }
  report.json.update(
      {{"seq_length", job.recipe.sequence_length}, {"iterations", job.recipe.iterations}});
  report.text += fmt::format("the run would take {}\n", count_of(job.recipe.iterations, "step"));
  const std::vector<PromptRow>& rows = static_cast<const PromptSet&>(*job.train).rows();
  const int64_t count = std::min(std::ssize(rows), job.config.examples_to_show);
  for (int64_t i = 0; i < count; ++i) {
    const PromptRow& row = rows[i * std::ssize(rows) / count];
    report.show({{row.ids, std::vector<float>(row.ids.size())}}, row.place, job.tokenizer.get());
    report.json["examples"].back()["answer"] = row.answer;
    if (!row.answer.empty())
      report.text += fmt::format("its answer: {}\n", on_one_line(row.answer));
  }
  return as_json ? dump_json(report.json) + "\n" : report.text;
}

}  // namespace

std::string dry_run_report(const Job& job, bool as_json) {
  if (job.recipe.rollouts) return prompts_report(job, as_json);
  Report report;
  for (size_t k = 0; k < 3; ++k) {
    if (job.examples[k]) add_counts(*job.examples[k], kSplitNames[k], report);
    if (job.corpus) add_counts(job, Split(k), report);
  }
  report.json["seq_length"] = job.recipe.sequence_length;
  report.json["iterations"] = job.recipe.iterations;
  report.json["unread_fields"] = job.unread_fields;
  report.text += fmt::format(
      "the run would take {}\n\n[[ ]] stand around what counts in the loss, and « » around a "
      "special token.\n",
      count_of(job.recipe.iterations, "step"));

  const int64_t all = job.examples[0] ? std::ssize(job.examples[0]->examples().refs)
                                      : std::min(job.train->size(), job.recipe.samples);
  const int64_t count = std::min(all, job.config.examples_to_show);
  for (int64_t i = 0; i < count; ++i) {
    if (!job.examples[0]) {
      const int64_t index = job.first_sample() + i;
      report.show(read_window(*job.train, index, job.recipe.sequence_length),
                  fmt::format("sample {}", index + 1), job.tokenizer.get());
      continue;
    }
    const ExampleList& list = job.examples[0]->examples();
    const ExampleRef& ref = list.refs[i * all / count];
    for (size_t k = 0; const Example& example : list.read_all(ref)) {
      const char* side = !list.has_pairs ? "" : k++ == 0 ? ", chosen" : ", rejected";
      report.show(example, list.place(ref) + side, job.tokenizer.get());
    }
  }
  return as_json ? dump_json(report.json) + "\n" : report.text;
}

}  // namespace megalith
