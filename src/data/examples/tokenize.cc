#include "data/examples/tokenize.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/progress.h"
#include "base/strings.h"
#include "data/examples/forms/preferences.h"
#include "data/examples/forms/version1.h"
#include "data/examples/row_source.h"

namespace megalith {
namespace {

constexpr size_t kMostNames = 64, kLongestName = 80, kLongestSample = 4096;

// A table cannot tell an empty text from a missing one.
bool is_blank(const ChatMessage& message) {
  return (message.role == "user" || message.is_answer()) && !message.tool_calls.truthy() &&
         message.reasoning.empty() && trimmed(message.content).empty();
}

bool has_unknown_role(const ChatMessage& message) {
  constexpr std::string_view kRoles[] = {"system", "developer", "user",     "assistant",
                                         "tool",   "ipython",   "function", "observation"};
  return message.weight == 0 && std::ranges::count(kRoles, message.role) == 0;
}

template <typename Names>
void add_names(const Names& names, std::set<std::string>& all) {
  for (const std::string& name : names) {
    if (all.size() < kMostNames && !all.contains(name))
      all.insert(name.substr(0, whole_characters(std::string_view(name).substr(0, kLongestName))));
  }
}

// What a thread makes of a RowBatch.
struct Result {
  ExampleBatch examples;
  ExampleNotes notes;
  std::array<int64_t, OddRows::kKinds> first_lines{};
  bool has_pairs = false;
  // The error for a text row with half of a pair, raised if other rows have both halves.
  std::string half_pair;
  std::exception_ptr error;
};

class Tokenization {
 public:
  Tokenization(const TokenizeJob& job, ExampleWriter& writer)
      : job_(job),
        writer_(writer),
        source_(job),
        progress_("tokenising " + job.path, source_.file_bytes(), {.bytes = true}),
        uses_(job.vocab_size) {
    for (const fs::path& file : job.files) notes_.sources.push_back({file.filename(), "line"});
  }

  // Threads take turns to read a batch, and hand in their results in the order that they read.
  void work() noexcept {
    for (bool more = true; more;) {
      RowBatch batch;
      Result result;
      std::unique_lock reading(reading_);
      const int64_t turn = batches_read_++;
      try {
        more = !failed_ && source_.read(batch);
      } catch (...) {
        result.error = std::current_exception();  // It comes after the rows that were read.
        failed_ = true;
      }
      reading.unlock();
      try {
        for (const RawRow& row : batch.rows) encode(row, batch, result);
      } catch (...) {
        result.error = std::current_exception();
      }
      std::unique_lock writing(writing_);
      has_written_.wait(writing, [&] { return batches_written_ == turn; });
      try {
        if (!error_) write(batch, result);
      } catch (...) {
        error_ = std::current_exception();
        failed_ = true;
      }
      ++batches_written_;
      has_written_.notify_all();
    }
  }

  void finish() {
    if (error_) std::rethrow_exception(error_);
    const OddRows& left_out = notes_.odd[OddRows::kNothingCounts];
    if (writer_.size() == 0 && left_out.count == 0)
      refuse("{} holds no examples; check the file", job_.path);
    if (writer_.size() == 0) {
      refuse(
          "no row of {} has an answer or a label to learn; check its roles and labels, or add "
          "--train-on-prompt",
          job_.path);
    }
    start_sources(job_.files.size() - 1);
    for (int32_t id = 0; id < job_.vocab_size; ++id) {
      if (uses_[id] != 0) notes_.tokens_used.push_back(id);
      if (uses_[id] & kCounted) notes_.tokens_counted.push_back(id);
    }
    writer_.finish(notes_);
  }

 private:
  enum Use : uint8_t { kUsed = 1, kCounted = 2 };

  void note_use(int32_t id, uint8_t use) {
    if (id >= job_.vocab_size) {
      refuse("the tokenizer gives the id {}, and the model has {} tokens; use the model's own", id,
             job_.vocab_size);
    }
    if ((uses_[id].load(std::memory_order_relaxed) & use) != use) uses_[id] |= use;
  }

  // A row of preferences gives two, and any other row one.
  std::vector<WrittenExample> read(const RawRow& row, ExampleNotes& notes) const {
    const DataConfig& config = job_.config;
    if (config.examples.version == 1) return {read_version1_example(row, config, job_.vocab_size)};
    Fields fields = Fields::of_row(row, config.examples.ignored_fields);
    std::vector<WrittenExample> written;
    if (config.examples.has_preferences()) {
      std::ranges::move(read_preference(fields, config.examples), std::back_inserter(written));
    } else {
      written.push_back(read_example(fields, config, job_.vocab_size));
    }
    add_names(fields.taken(), notes.read_fields);
    add_names(fields.untaken(), notes.unread_fields);
    add_names(job_.encoder.unused_fields(written[0].chat), notes.unread_fields);
    return written;
  }

  // Returns the examples that have something to learn. A pair gives both of its own, or none.
  std::vector<Example> encode(std::vector<WrittenExample> written) const {
    std::vector<Example> all;
    for (WrittenExample& each : written) {
      std::vector<Example> examples = job_.encoder.encode(std::move(each));
      std::erase_if(examples, [](const Example& example) { return example.counted() == 0; });
      if (examples.empty() || written.size() == 1) return examples;
      if (examples.size() > 1)
        refuse(
            "an answer has several turns, and the chat template rewrites the earlier ones; let the "
            "two answers differ only in their last turn");
      all.push_back(std::move(examples[0]));
    }
    return all;
  }

  void encode(const RawRow& row, const RowBatch& batch, Result& result) try {
    ExampleNotes& notes = result.notes;
    std::vector<WrittenExample> all = read(row, notes);
    const WrittenExample& written = all[0];
    const std::vector<ChatMessage>& messages = written.chat.messages;
    std::array<bool, OddRows::kKinds> odd{};
    odd[OddRows::kBlank] = std::ranges::any_of(messages, is_blank);
    odd[OddRows::kUnknownRole] = std::ranges::any_of(messages, has_unknown_role);
    const bool has_messages = written.form == Form::kChat || written.form == Form::kPair;
    if (has_messages) job_.encoder.require_format();
    notes.has_messages |= has_messages;
    notes.has_text |= written.form == Form::kText;
    result.has_pairs |= written.form == Form::kPair;
    if (!written.missing_half.empty() && result.half_pair.empty()) {
      result.half_pair = fmt::format("{}: there is no value for \"{}\", as other rows have",
                                     place_of(row, batch), written.missing_half);
    }
    const std::string prompt = notes.sample_prompt.empty() ? job_.encoder.prompt_of(written) : "";

    int64_t kept = 0;
    for (const Example& example : encode(std::move(all))) {
      for (size_t i = 0; i < example.ids.size(); ++i) {
        note_use(example.ids[i], kUsed);
        if (i > 0 && example.weights[i] > 0) note_use(example.label(i), kUsed | kCounted);
      }
      result.examples.add(example, row.line, /*same_row=*/kept++ > 0);
    }
    if (kept == 0) odd = {};
    odd[OddRows::kNothingCounts] = kept == 0;
    odd[OddRows::kSeveralExamples] =
        kept > 1 && has_messages && !job_.config.examples.has_preferences();
    for (size_t kind = 0; kind < odd.size(); ++kind) {
      if (odd[kind] && notes.odd[kind].count++ == 0) result.first_lines[kind] = row.line;
    }
    if (kept > 0 && !prompt.empty()) notes.sample_prompt = prompt.substr(0, kLongestSample);
  } catch (const Error& error) {
    refuse("{}: {}", place_of(row, batch), error.what());
  }

  std::string place_of(const RawRow& row, const RowBatch& batch) const {
    return fmt::format("{}, {} {}", job_.files[batch.file].string(), batch.unit, row.line);
  }

  void start_sources(size_t last) {
    while (sources_started_ <= last)
      notes_.sources[sources_started_++].first_example = writer_.size();
  }

  void write(const RowBatch& batch, Result& result) {
    has_pairs_ |= result.has_pairs;
    if (half_pair_.empty()) half_pair_ = result.half_pair;
    if (has_pairs_ && !half_pair_.empty()) refuse("{}; mend or remove the row", half_pair_);
    if (result.error) std::rethrow_exception(result.error);
    if (batch.rows.empty()) return;
    start_sources(batch.file);
    notes_.sources[batch.file].unit = batch.unit;
    const ExampleNotes& more = result.notes;
    for (size_t kind = 0; kind < more.odd.size(); ++kind) {
      OddRows& odd = notes_.odd[kind];
      if (odd.count == 0) odd.first = notes_.place(batch.file, result.first_lines[kind]);
      odd.count += more.odd[kind].count;
    }
    add_names(more.read_fields, notes_.read_fields);
    add_names(more.unread_fields, notes_.unread_fields);
    notes_.has_messages |= more.has_messages;
    notes_.has_text |= more.has_text;
    if (notes_.sample_prompt.empty()) notes_.sample_prompt = more.sample_prompt;
    writer_.append(result.examples);
    progress_.update(batch.position);
  }

  const TokenizeJob& job_;
  ExampleWriter& writer_;

  std::mutex reading_;
  RowSource source_;
  int64_t batches_read_ = 0;

  std::mutex writing_;
  std::condition_variable has_written_;
  int64_t batches_written_ = 0;
  Progress progress_;
  ExampleNotes notes_;
  size_t sources_started_ = 0;
  bool has_pairs_ = false;
  std::string half_pair_;
  std::exception_ptr error_;

  std::atomic<bool> failed_ = false;
  std::vector<std::atomic<uint8_t>> uses_;  // By id.
};

}  // namespace

void tokenize_examples(const TokenizeJob& job, ExampleWriter& writer) {
  Tokenization tokenization(job, writer);
  {
    std::vector<std::jthread> others;
    try {
      for (int i = 1; i < job.threads; ++i) others.emplace_back([&] { tokenization.work(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
    tokenization.work();
  }
  tokenization.finish();
}

}  // namespace megalith
