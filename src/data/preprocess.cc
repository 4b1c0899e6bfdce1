#include "data/preprocess.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "data/text_cutter.h"
#include "formats/documents.h"

namespace megalith {
namespace {

constexpr size_t kBatchBytes = 1 << 18;

// Text for one key's writer, and what ends after it.
struct Item {
  enum class End { kNothing, kSequence, kDocument, kTextFile };

  size_t key = 0;
  TextPiece piece;
  End end = End::kNothing;
  std::vector<int32_t> ids;
};

// What a thread takes at a time.
struct Batch {
  std::vector<Item> items;
  int64_t position = 0;  // In the bytes of all the input files.
};

class BatchReader {
 public:
  BatchReader(const PreprocessJob& job, const Tokenizer& tokenizer)
      : job_(job), tokenizer_(tokenizer) {}

  // Empty at the end of the last file.
  Batch next() {
    Batch batch;
    for (size_t bytes = 0; bytes < kBatchBytes && (file_ || open_next());) {
      const size_t first = batch.items.size();
      const bool more = file_->is_json() ? read_object(batch.items) : read_text(batch.items);
      for (const Item& item : std::span(batch.items).subspan(first)) {
        bytes += sizeof item + item.piece.text.size();
        has_text_ |= !item.piece.text.empty();
      }
      batch.position = earlier_bytes_ + file_->file_position();
      if (more) continue;
      if (!has_text_ && job_.inputs.size() > 1) warn("{} holds no text", job_.inputs[opened_ - 1]);
      earlier_bytes_ = batch.position;
      file_.reset();
    }
    return batch;
  }

 private:
  bool open_next() {
    if (opened_ == job_.inputs.size()) return false;
    const std::string& path = job_.inputs[opened_++];
    file_.emplace(path, job_.json_keys);
    if (!file_->is_json() && job_.json_keys.size() > 1) {
      refuse("{} is plain text, which has no keys; give --json-keys one key, or only JSON Lines",
             path);
    }
    cutter_.emplace(tokenizer_, path, kBatchBytes);
    has_text_ = false;
    return true;
  }

  bool read_object(std::vector<Item>& items) {
    std::vector<Field> fields;
    if (!file_->read_object(fields)) return false;
    for (size_t key = 0; key < fields.size(); ++key) {
      if (fields[key].empty()) fields[key].emplace_back();
      for (std::string& text : fields[key]) {
        items.push_back({.key = key, .piece = {std::move(text)}, .end = Item::End::kSequence});
      }
      items.back().end = Item::End::kDocument;
    }
    return true;
  }

  bool read_text(std::vector<Item>& items) {
    std::string text;
    const bool more = file_->read_text(text);
    cutter_->append(text);
    while (auto piece = cutter_->cut()) items.push_back({.piece = std::move(*piece)});
    if (!more) items.push_back({.piece = cutter_->finish(), .end = Item::End::kTextFile});
    return more;
  }

  const PreprocessJob& job_;
  const Tokenizer& tokenizer_;
  size_t opened_ = 0;
  int64_t earlier_bytes_ = 0;
  std::optional<DocumentReader> file_;
  std::optional<TextCutter> cutter_;
  bool has_text_ = false;
};

// As in Megatron, an empty string makes no sequence, and an empty document gets no end mark.
class BatchWriter {
 public:
  BatchWriter(std::deque<TokenFileWriter>& writers, std::optional<int32_t> end_mark)
      : writers_(writers), end_mark_(end_mark) {}

  void write(const Batch& batch) {
    for (const Item& item : batch.items) {
      TokenFileWriter& writer = writers_[item.key];
      if (!item.ids.empty()) {
        // A sequence stays open until more ids come, since the end mark may have to join it.
        if (state_ == State::kAfterSequence) writer.end_sequence();
        writer.append(item.ids);
        state_ = State::kInSequence;
      }
      if (item.end == Item::End::kSequence) {
        if (state_ == State::kInSequence) state_ = State::kAfterSequence;
      } else if (item.end != Item::End::kNothing) {
        if (state_ != State::kEmpty) {
          if (end_mark_) writer.append({&*end_mark_, 1});
          writer.end_sequence(/*divisible=*/item.end == Item::End::kTextFile);
        }
        writer.end_document();
        state_ = State::kEmpty;
      }
    }
  }

 private:
  enum class State { kEmpty, kInSequence, kAfterSequence };

  std::deque<TokenFileWriter>& writers_;
  std::optional<int32_t> end_mark_;
  State state_ = State::kEmpty;
};

// Each thread reads a batch, works on it, and waits for its turn to write it. So memory holds a
// batch for each thread, and the error that is thrown is the one that comes first in the input.
template <typename Work, typename Write>
void run_in_order(int threads, BatchReader& reader, Work work, Write write) {
  std::mutex reading, writing;
  std::condition_variable turn_passed;
  int64_t tickets = 0, turn = 0;
  bool drained = false;
  std::exception_ptr first_error;

  const auto serve_one = [&] {
    Batch batch;
    std::exception_ptr error;
    const auto attempt = [&error](auto step) {
      try {
        if (!error) step();
      } catch (...) {
        error = std::current_exception();
      }
    };

    std::unique_lock read_lock(reading);
    if (drained) return false;
    const int64_t ticket = tickets++;
    attempt([&] { batch = reader.next(); });
    drained = batch.items.empty();
    read_lock.unlock();

    attempt([&] { work(batch); });

    std::unique_lock write_lock(writing);
    turn_passed.wait(write_lock, [&] { return turn == ticket; });
    if (!first_error) {
      attempt([&] { write(batch); });
      first_error = error;
    }
    ++turn;
    turn_passed.notify_all();
    return !first_error;
  };
  const auto serve = [&] {
    while (serve_one()) continue;
  };
  {
    std::vector<std::jthread> others;
    for (int i = 1; i < threads; ++i) others.emplace_back(serve);
    serve();
  }
  if (first_error) std::rethrow_exception(first_error);
}

// The size of the inputs, or 0 if one is a pipe. A wrong path is refused now, not hours later.
int64_t check_inputs(const std::vector<std::string>& paths) {
  int64_t total = 0;
  bool known = true;
  for (const std::string& path : paths) {
    std::error_code error;
    if (fs::is_directory(path, error)) {
      refuse("{} is a folder; name its files, as in {}", path, (fs::path(path) / "*").string());
    }
    if (fs::is_other(path, error)) {  // Opening and closing a pipe would end its writer.
      known = false;
    } else {
      open_for_reading(path);
      total += static_cast<int64_t>(fs::file_size(path));
    }
  }
  return known ? total : 0;
}

// --split deals out whole sequences, which wants many. Training shuffles them, and each seam breaks
// a sample's context, which wants few. A hundred give splits to the nearest percent.
int32_t text_sequence_length(int64_t tokens) {
  return static_cast<int32_t>(std::clamp<int64_t>((tokens + 99) / 100, 64, 65536));
}

}  // namespace

std::string output_prefix_for(const std::string& prefix, const std::string& key) {
  // A key may hold a slash, and must not lead into another folder.
  return fmt::format("{}_{}_document", prefix, join(split(key, '/'), "_"));
}

std::deque<TokenFileWriter> preprocess(const PreprocessJob& job, const Tokenizer& tokenizer,
                                       const std::string& prefix) {
  const auto end_mark = job.append_eod ? tokenizer.end_of_document() : std::nullopt;
  if (job.append_eod && !end_mark) {
    refuse("--append-eod needs an end-of-document token, and {} has none; drop the flag",
           tokenizer.describe());
  }
  Progress progress("tokenising", check_inputs(job.inputs), {.bytes = true});

  make_folders(fs::path(prefix).parent_path());
  std::deque<TokenFileWriter> writers;
  for (const std::string& key : job.json_keys) {
    if (std::ranges::count(job.json_keys, key) > 1) refuse("--json-keys names {} twice", key);
    writers.emplace_back(output_prefix_for(prefix, key), tokenizer.vocab_size());
  }

  BatchReader reader(job, tokenizer);
  BatchWriter output(writers, end_mark);
  const auto encode = [&](Batch& batch) {
    for (Item& item : batch.items) {
      if (!item.piece.text.empty()) encode_piece(tokenizer, item.piece, item.ids);
    }
  };
  run_in_order(job.threads, reader, encode, [&](const Batch& batch) {
    output.write(batch);
    if (batch.position > 0) {
      progress.update(batch.position, human_count(writers[0].tokens()) + " tokens");
    }
  });

  for (size_t key = 0; key < writers.size(); ++key) {
    TokenFileWriter& writer = writers[key];
    if (writer.tokens() == 0) {
      refuse("there is no text in {:.300}{}; check the input", join(job.inputs, ", "),
             writers.size() > 1 ? " under the key " + job.json_keys[key] : "");
    }
    writer.finish(text_sequence_length(writer.tokens()));
  }
  return writers;
}

}  // namespace megalith
