#include "formats/token_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "formats/packed.h"
#include "io/digest.h"
#include "io/untrusted.h"

namespace megalith {
namespace {

// The header: magic, u64 version, u8 type, u64 sequences, u64 length of the document array.
constexpr std::string_view kMagic("MMIDIDX\0\0", 9);
constexpr size_t kVersionAt = 9, kTypeAt = 17, kSequencesAt = 18, kDocumentsAt = 26,
                 kHeaderSize = 34;

// Codes 6 and 7 are floats, which no token file uses.
enum TypeCode : uint8_t { kU8 = 1, kI8 = 2, kI16 = 3, kI32 = 4, kI64 = 5, kU16 = 8 };

// Calls `action` with a zero of the type; not at all if the code is no integer type's.
template <typename Action>
void with_type(uint8_t code, Action action) {
  if (code == kU8) action(uint8_t{});
  if (code == kI8) action(int8_t{});
  if (code == kI16) action(int16_t{});
  if (code == kI32) action(int32_t{});
  if (code == kI64) action(int64_t{});
  if (code == kU16) action(uint16_t{});
}

int64_t width_of(uint8_t code) {
  int64_t width = 0;
  with_type(code, [&](auto zero) { width = sizeof zero; });
  return width;
}

constexpr std::string_view kMend = "copy the pair again, or make it with `megalith preprocess`";

// In the writer's log of ends, a sequence is its length, negated if it is divisible.
constexpr int64_t kDocumentEnd = INT64_MIN;

template <typename OnSequence, typename OnDocument>
void replay(const MappedFile& log, int64_t longest, OnSequence on_sequence,
            OnDocument on_document) {
  constexpr size_t kBlock = 1 << 20;
  for (size_t at = 0; at < log.bytes().size(); at += kBlock) {
    const std::string_view block = log.bytes().substr(at, kBlock);
    for (const int64_t end : std::span(reinterpret_cast<const int64_t*>(block.data()),
                                       block.size() / sizeof(int64_t))) {
      if (end == kDocumentEnd) {
        on_document();
        continue;
      }
      const int64_t length = std::abs(end);
      const int64_t pieces = end < 0 ? (length + longest - 1) / longest : 1;
      for (int64_t i = 0; i < pieces; ++i) {
        on_sequence(static_cast<int32_t>(length / pieces + (i < length % pieces)));
      }
    }
    log.evict(block);
  }
}

}  // namespace

TokenFile::TokenFile(const std::string& prefix)
    : TokenFile{map_untrusted(prefix + ".idx"), map_untrusted(prefix + ".bin"), prefix + ".bin"} {}

TokenFile::TokenFile(MappedFile index, MappedFile data, std::string name, std::string digest)
    : index_(std::move(index)),
      data_(std::move(data)),
      index_watch_(std::make_unique<FileWatch>(index_)),
      data_watch_(std::make_unique<FileWatch>(data_)),
      name_(std::move(name)),
      digest_(std::move(digest)) {
  read_header();
  if (!digest_.empty()) return;
  check_extents();
  digest_ = compute_digest();
}

// The index lists where each document starts, and where the last one ends.
int64_t TokenFile::documents() const {
  return std::max<int64_t>(0, unpacked<int64_t>(index_.bytes(), kDocumentsAt) - 1);
}

int64_t TokenFile::token_bytes() const { return width_of(type_); }

void TokenFile::read_header() {
  const std::string path = index_.path();
  const std::string_view bytes = index_.bytes();
  if (bytes.starts_with("TNTIDX")) {
    refuse(
        "{} is the old lazy or cached index (TNTIDX); tokenise the text again with "
        "`megalith preprocess`, or with --dataset-impl mmap",
        path);
  }
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size()))) {
    refuse("{} is not a Megatron index, which starts with MMIDIDX; {}", path, kMend);
  }
  if (bytes.size() < kHeaderSize) {
    refuse("{} is truncated: its {} bytes do not hold a header; {}", path, bytes.size(), kMend);
  }
  if (const auto version = unpacked<uint64_t>(bytes, kVersionAt); version != 1) {
    refuse("{} has version {}, and only 1 exists; {}", path, version, kMend);
  }
  type_ = bytes[kTypeAt];
  if (width_of(type_) == 0) {
    refuse("{} has type code {}, which is no integer type and cannot be token ids; {}", path, type_,
           kMend);
  }
  const auto sequences = unpacked<uint64_t>(bytes, kSequencesAt);
  const auto documents = unpacked<uint64_t>(bytes, kDocumentsAt);
  const uint64_t size = kHeaderSize + 12 * sequences + 8 * documents;
  if (sequences > bytes.size() || documents > bytes.size() || size > bytes.size()) {
    refuse("{} is truncated: its {} bytes are too few for the {} sequences that it lists; {}", path,
           human_count(std::ssize(bytes)), sequences, kMend);
  }
  // A multimodal index ends with a mode for each sequence, and no flag announces it.
  if (bytes.size() != size && bytes.size() != size + sequences) {
    refuse("{} is damaged: it has {} bytes, and its header accounts for {}; {}", path, bytes.size(),
           size, kMend);
  }
  sequences_ = static_cast<int64_t>(sequences);
  lengths_ = bytes.data() + kHeaderSize;
  offsets_ = lengths_ + sequences_ * sizeof(int32_t);
}

void TokenFile::check_extents() const {
  const int64_t width = width_of(type_);
  constexpr int64_t kMostSpareEmpty = 10'000'000;  // Each costs memory in a run, and adds nothing.
  int64_t needed = 0, empty = 0;
  for (int64_t i = 0; i < sequences_; ++i) {
    const auto offset = load<int64_t>(offsets_, i);
    if (length(i) < 0 || offset < 0 || offset > INT64_MAX / 2 || (offset & (width - 1)) != 0) {
      refuse("{} is damaged: sequence {} has {} tokens at byte {}; {}", index_.path().string(), i,
             length(i), offset, kMend);
    }
    if (empty += length(i) == 0; empty - (i + 1 - empty) > kMostSpareEmpty) {
      refuse("{} has {} empty sequences among its first {}, which is past the limit; {}",
             index_.path().string(), human_count(empty), human_count(i + 1), kMend);
    }
    needed = std::max(needed, offset + length(i) * width);
  }
  const int64_t size = std::ssize(data_.bytes());
  if (size < needed) {
    refuse("{} is truncated, or not this index's: it has {} bytes, and {} lists {}; {}",
           data_.path().string(), human_count(size), index_.path().string(), human_count(needed),
           kMend);
  }
  if (size > needed) {
    refuse("{} has {} bytes, and {} lists only {}, so they are not one pair; {}",
           data_.path().string(), human_count(size), index_.path().string(), human_count(needed),
           kMend);
  }
}

std::string TokenFile::compute_digest() const {
  Hasher hasher;
  hasher.add({lengths_, sequences_ * sizeof(int32_t)});
  hasher.add_spread(data_.bytes());
  return hasher.digest().xxh3;
}

// Users touch their files to avoid a scratch disk's purge, so a new timestamp alone proves nothing.
void TokenFile::require_unchanged() const {
  using enum FileWatch::Change;
  for (FileWatch* watch : {index_watch_.get(), data_watch_.get()}) {
    const FileWatch::Change change = watch->change();
    if (change == kNone) continue;
    if (change == kNewTime && watch->accept_new_time([&] { return compute_digest() == digest_; }))
      continue;
    fail("{} {} while it was in use; restore it, and start again", watch->path().string(),
         change == kUnreadable ? "was cut short, or its disk failed," : "was changed");
  }
}

void TokenFile::read(int64_t sequence, int64_t offset, std::span<int32_t> ids,
                     int64_t vocab_size) const {
  MEGALITH_CHECK(sequence >= 0 && sequence < sequences_);
  MEGALITH_CHECK(offset >= 0 && offset + std::ssize(ids) <= length(sequence));
  const auto first_byte = load<uint64_t>(offsets_, sequence);
  // The index was checked when it was opened, and may have been overwritten since.
  MEGALITH_CHECK(first_byte <= data_.bytes().size() &&
                 uint64_t(offset + ids.size()) * token_bytes() <=
                     data_.bytes().size() - first_byte);
  const char* start = data_.bytes().data() + first_byte;
  with_type(type_, [&]<typename T>(T) {
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      const int64_t id = +load<T>(start, offset + i);
      if (id < 0 || id >= vocab_size) {
        refuse(
            "{}: sequence {} holds the id {}, and the vocabulary has only {} ids; use the "
            "tokenizer or --vocab-size that the data was made with, or tokenise it again",
            name_, sequence, id, vocab_size);
      }
      ids[i] = static_cast<int32_t>(id);
    }
  });
}

TokenFileWriter::TokenFileWriter(const std::string& prefix, int64_t vocab_size)
    : data_(prefix + ".bin"),
      index_(prefix + ".idx"),
      ends_(prefix + ".idx.ends"),
      wide_(vocab_size >= 65500) {}  // Megatron's threshold, so that the bytes are the same.

void TokenFileWriter::append(std::span<const int32_t> ids) {
  tokens_ += std::ssize(ids);
  if (wide_) return data_.append(as_chars(ids));
  const std::vector<uint16_t> narrow(ids.begin(), ids.end());
  data_.append(as_chars(std::span(narrow)));
}

void TokenFileWriter::end_sequence(bool divisible) {
  const int64_t length = tokens_ - sequence_start_;
  sequence_start_ = tokens_;
  ends_.append_value(divisible || length > INT32_MAX ? -length : length);
}

void TokenFileWriter::end_document() {
  MEGALITH_CHECK(sequence_start_ == tokens_);
  ends_.append_value(kDocumentEnd);
  ++documents_;
}

void TokenFileWriter::finish(int32_t longest) {
  const MappedFile log = ends_.map();
  const auto nothing = [] {};
  replay(
      log, longest, [&](int32_t) { ++sequences_; }, nothing);

  const TypeCode type = wide_ ? kI32 : kU16;
  index_.append(kMagic);
  index_.append_value<uint64_t>(1);
  index_.append_value(type);
  index_.append_value(sequences_);
  index_.append_value(documents_ + 1);

  const auto write_length = [&](int32_t length) { index_.append_value(length); };
  replay(log, longest, write_length, nothing);

  int64_t offset = 0;
  const auto write_offset = [&](int32_t length) {
    index_.append_value(offset);
    offset += length * width_of(type);
  };
  replay(log, longest, write_offset, nothing);

  int64_t sequence = 0;
  const auto count_sequence = [&](int32_t) { ++sequence; };
  const auto write_document_start = [&] { index_.append_value(sequence); };
  write_document_start();
  replay(log, longest, count_sequence, write_document_start);
}

void TokenFileWriter::publish() {
  data_.sync();
  index_.sync();
  // Two files cannot be renamed atomically. The old index is removed first, so that it never
  // describes the new tokens; by then the new pair is complete on disk. The old tokens are held
  // open, since freeing a large file inside rename() would stretch that window to seconds.
  const Descriptor old(::open(data_.destination().c_str(), O_PATH | O_CLOEXEC));
  if (unlink(index_.destination().c_str()) != 0 && errno != ENOENT) {
    fail_on_file("replace", index_.destination(), errno);
  }
  data_.rename_to_destination();
  index_.rename_to_destination();
  sync_folder(fs::absolute(index_.destination()).parent_path());
}

TokenFile TokenFileWriter::open(std::string name) {
  return {index_.map(), data_.map(), std::move(name)};
}

}  // namespace megalith
