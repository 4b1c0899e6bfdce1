// Megatron's data sets: PREFIX.bin holds token ids, and PREFIX.idx cuts them into sequences.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "base/file.h"
#include "io/file_watch.h"
#include "io/scratch_file.h"

namespace megalith {

// A memory-mapped .bin and .idx pair. The whole index is checked against both files' sizes on
// opening.
class TokenFile {
 public:
  explicit TokenFile(const std::string& prefix);
  // `name` stands for the pair in errors about its ids.
  // With the `digest` from an earlier opening of the same files, only the header is read.
  TokenFile(MappedFile index, MappedFile data, std::string name, std::string digest = "");

  const std::string& name() const { return name_; }
  int64_t sequences() const { return sequences_; }
  int64_t documents() const;
  int64_t token_bytes() const;
  const std::string& digest() const {
    return digest_;
  }  // A hash of the lengths and the ids, or of a sample of them.
  int32_t length(int64_t sequence) const { return load<int32_t>(lengths_, sequence); }

  // Fills `ids` from `offset` tokens into the sequence. Refuses an id outside [0, vocab_size).
  void read(int64_t sequence, int64_t offset, std::span<int32_t> ids, int64_t vocab_size) const;
  // Throws if the files have changed since they were opened. Call it after reading, and also after
  // a read has failed.
  void require_unchanged() const;

 private:
  // The index's arrays are misaligned.
  template <typename T>
  static T load(const char* array, int64_t i) {
    T value;
    std::memcpy(&value, array + i * sizeof(T), sizeof(T));
    return value;
  }

  void read_header();
  void check_extents() const;
  std::string compute_digest() const;

  MappedFile index_, data_;
  std::unique_ptr<FileWatch> index_watch_, data_watch_;
  std::string name_, digest_;
  uint8_t type_ = 0;
  int64_t sequences_ = 0;
  const char* lengths_ = nullptr;  // int32, in tokens.
  const char* offsets_ = nullptr;  // int64, in bytes.
};

// Writes a pair in constant memory. Nothing changes at the prefix before publish().
class TokenFileWriter {
 public:
  TokenFileWriter(const std::string& prefix, int64_t vocab_size);

  void append(std::span<const int32_t> ids);
  // Ends the sequence that append() has built. finish() may cut a divisible one into several.
  void end_sequence(bool divisible = false);
  void end_document();

  // Writes the index, with divisible sequences cut evenly into at most `longest` tokens each.
  void finish(int32_t longest = INT32_MAX);
  // After finish(): renames the pair into place, replacing an earlier one.
  void publish();
  // After finish(): the pair for reading, published or not.
  TokenFile open(std::string name);

  int64_t tokens() const { return tokens_; }
  int64_t documents() const { return documents_; }
  int64_t sequences() const { return sequences_; }  // Known after finish().

 private:
  ScratchFile data_, index_;
  ScratchFile ends_;  // An int64 for each end_sequence() and end_document().
  bool wide_;
  int64_t tokens_ = 0, sequence_start_ = 0, documents_ = 0, sequences_ = 0;
};

}  // namespace megalith
