#include "data/examples.h"

#include <algorithm>
#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "data/data_path.h"

namespace megalith {
namespace {

constexpr size_t kBytesAtOnce = 2 << 20;

// One row on its way to being an example.
struct PendingRow {
  RawRow row;
  Form form = Form::kUnknown;
  Example example;
  std::string prompt;
  bool has_blank = false, has_stranger = false, spells_end = false;
  std::exception_ptr error;
};

// Rows that share an oddity, for one warning.
struct OddRows {
  int64_t count = 0, first_line = 0;

  void add(const RawRow& row) {
    if (count++ == 0) first_line = row.line;
  }
  void report(const std::string& path, std::string_view what) const {
    if (count > 0)
      warn("{}: {}: {}, the first on line {}", path, what, human_count(count), first_line);
  }
};

// A table cannot tell an empty text from a missing one.
bool says_nothing(const ChatMessage& message) {
  return message.role != "system" &&
         message.content.find_first_not_of(" \t\n") == std::string::npos;
}

bool is_stranger(const ChatMessage& message) {
  constexpr std::string_view kRoles[] = {"system", "developer", "user", "assistant", "tool"};
  return std::ranges::count(kRoles, message.role) == 0;
}

class Reader {
 public:
  Reader(const DataConfig& config, const ExampleEncoder& encoder, int64_t vocab_size, int threads)
      : config_(config), encoder_(encoder), vocab_size_(vocab_size), threads_(threads) {}

  void add(const std::string& flag, const std::vector<std::string>& words,
           const std::array<double, 3>& weights) {
    const PathList list = parse_paths(flag, words);
    if (list.weights.size() > 1) {
      refuse(
          "{} has weights, and an epoch takes each example once; leave them out, and name a file "
          "twice to count it twice",
          flag);
    }
    for (const std::string& path : list.paths) {
      std::vector<Example> examples = examples_in(path);
      const std::array<int64_t, 4> bounds = split_bounds(weights, std::ssize(examples));
      for (size_t k = 0; k < 3; ++k) {
        std::move(examples.begin() + bounds[k], examples.begin() + bounds[k + 1],
                  std::back_inserter(files.splits[k]));
      }
    }
  }

  ExampleFiles files;

 private:
  void encode(PendingRow& item, const std::string& path) const {
    try {
      const WrittenExample written = read_example(item.row.parse(), config_, vocab_size_);
      item.form = written.form;
      item.example = {encoder_.encode(written), written.form == Form::kText};
      item.prompt = encoder_.prompt_of(written);
      item.has_blank = std::ranges::any_of(written.messages, says_nothing);
      item.has_stranger = std::ranges::any_of(written.messages, is_stranger);
      item.spells_end = encoder_.spells_end(written);
      for (const int32_t id : item.example.ids) {
        if (id < vocab_size_) continue;
        refuse("the tokenizer gives the id {}, and the model has {} tokens; use the model's own",
               id, vocab_size_);
      }
    } catch (const Error& error) {
      refuse("{}, line {}: {}", path, item.row.line, error.what());
    }
  }

  // Empty at the end of the file. An error waits its turn, so that the first one is reported.
  std::vector<PendingRow> next_batch(RowReader& reader, const std::string& path) const {
    std::vector<PendingRow> items;
    try {
      size_t bytes = 0;
      for (RawRow row; bytes < kBytesAtOnce && reader.read(row);) {
        bytes += items.emplace_back(PendingRow{std::exchange(row, {})}).row.json.size();
      }
    } catch (const Error&) {
      items.push_back({.error = std::current_exception()});
    }
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i = next++; i < items.size(); i = next++) {
        try {
          if (!items[i].error) encode(items[i], path);
        } catch (...) {
          items[i].error = std::current_exception();
        }
      }
    };
    {
      std::vector<std::jthread> others;
      for (int i = 1; i < std::min<int64_t>(threads_, std::ssize(items)); ++i)
        others.emplace_back(work);
      work();
    }
    return items;
  }

  std::vector<Example> examples_in(const std::string& path) {
    if (std::error_code unreadable;
        !is_text_path(path, config_) && fs::exists(path + ".idx", unreadable)) {
      refuse("{} is tokenised documents, which cannot be examples; add --data-kind documents",
             path);
    }
    RowReader reader = open_rows(path, config_);
    if (!reader.is_json() && !is_table_name(path) && fs::is_regular_file(path) &&
        !is_plain_text_name(path)) {
      info("{} is not JSON, so it is read as a table", path);
    }
    Progress progress("tokenising " + path, fs::is_regular_file(path) ? fs::file_size(path) : 0,
                      {.bytes = true});
    std::vector<Example> examples;
    OddRows idle, blank, strange, spelt;
    for (std::vector<PendingRow> items; !(items = next_batch(reader, path)).empty();) {
      for (PendingRow& item : items) {
        if (item.error) std::rethrow_exception(item.error);
        const bool messages = item.form != Form::kText && item.form != Form::kIds;
        if (messages) encoder_.require_format();
        files.has_messages |= messages;
        files.has_text |= item.form == Form::kText;
        if (item.example.counted() == 0) {
          idle.add(item.row);
          continue;
        }
        if (item.has_blank) blank.add(item.row);
        if (item.has_stranger) strange.add(item.row);
        if (item.spells_end) spelt.add(item.row);
        if (files.sample_prompt.empty()) files.sample_prompt = item.prompt;
        examples.push_back(std::move(item.example));
      }
      progress.update(reader.file_position());
    }
    if (examples.empty() && idle.count == 0) refuse("{} holds no examples; check the file", path);
    if (examples.empty()) {
      refuse(
          "no row of {} has an answer or a label to learn; check its roles and labels, or add "
          "--train-on-prompt",
          path);
    }
    idle.report(path, "rows with no answer or label to learn are left out");
    blank.report(path,
                 "rows with an empty prompt or answer count as they are, unless you remove them");
    strange.report(path, "rows have an unknown role, whose turns do not count as answers");
    spelt.report(path, "rows spell the end token, which stays text there; it is added anyway");
    return examples;
  }

  const DataConfig& config_;
  const ExampleEncoder& encoder_;
  int64_t vocab_size_;
  int threads_;
};

}  // namespace

int64_t Example::counted() const {
  return ids.empty() ? 0 : places() - std::count(labels.begin() + 1, labels.end(), kIgnoredLabel);
}

ExampleFiles read_examples(const DataConfig& config, const ExampleEncoder& encoder,
                           int64_t vocab_size, int threads) {
  check_data_flags(config);
  if (config.mock) refuse("--mock-data makes no examples; drop it, or --data-kind examples");
  Reader reader(config, encoder, vocab_size, threads);
  if (!config.paths.empty()) reader.add("--data-path", config.paths, parse_split(config.split));
  for (size_t k = 0; k < 3; ++k) {
    std::array<double, 3> whole{};
    whole[k] = 1;
    reader.add(kSplitFlags[k], *per_split_paths(config)[k], whole);
  }
  return std::move(reader.files);
}

std::string describe(std::span<const Example> examples) {
  int64_t tokens = 0, counted = 0;
  for (const Example& example : examples) {
    tokens += std::ssize(example.ids);
    counted += example.counted();
  }
  return fmt::format("{}, {} tokens, {} counted", count_of(std::ssize(examples), "example"),
                     human_count(tokens), human_count(counted));
}

std::string marked_text(const Example& example, const Tokenizer* tokenizer) {
  constexpr size_t kEnd = 300;  // The bytes that each end of a part keeps.
  const std::span<const int32_t> ids = example.ids;
  const auto text_up_to = [&](size_t end) {
    if (tokenizer) return tokenizer->decode(ids.first(end));
    std::string numbers;
    for (const int32_t id : ids.first(end)) numbers += fmt::format("{} ", id);
    return numbers;
  };
  const auto counts = [&](size_t i) { return i > 0 && example.labels[i] != kIgnoredLabel; };
  std::string shown;
  for (size_t first = 0, end = 0, done = 0; first < ids.size(); first = end) {
    if (shown.size() > 8 * kEnd) return shown + " ...";
    while (end < ids.size() && counts(end) == counts(first)) ++end;
    const std::string text = text_up_to(end);
    std::string part = text.substr(std::min(std::exchange(done, text.size()), text.size()));
    if (const std::string_view view = part; part.size() > 3 * kEnd) {
      const size_t head = whole_characters(view.substr(0, kEnd));
      part.replace(head, whole_characters(view.substr(0, part.size() - kEnd)) - head, " ... ");
    }
    shown += counts(first) ? "[[" + on_one_line(part) + "]]" : on_one_line(part);
  }
  return shown;
}

}  // namespace megalith
