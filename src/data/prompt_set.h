// The rows that GRPO trains on: prompts, each with what its rewards need.
#pragma once

#include "data/examples/encoder.h"

namespace megalith {

struct PromptRow {
  std::vector<int32_t> ids;
  std::string answer;  // Empty if it has none.
  std::string json;    // The whole row, on one line.
  std::string place;   // "FILE, line 12"
};

struct PromptSplits {
  std::array<std::vector<PromptRow>, 3> rows;
  std::string sample_prompt;
  bool has_chats = false;
};

// Reads and tokenises the rows that the data flags name. `check_answer` may refuse a row.
PromptSplits read_prompts(const DataConfig& config, const ExampleEncoder& encoder,
                          int64_t vocab_size,
                          const std::function<void(std::string_view)>& check_answer);

// One split's prompts. A sample is a completion, so each prompt stands for `group` samples in a
// row.
class PromptSet final : public Dataset {
 public:
  // With a seed, each epoch has an order of its own.
  PromptSet(std::vector<PromptRow> rows, int64_t group, std::optional<uint32_t> seed);

  int64_t size() const override { return samples_per_epoch(); }
  int64_t samples_per_epoch() const override { return std::ssize(rows_) * group_; }
  // Gives the prompt alone, as plain text would be given.
  void read(int64_t index, const Sample& sample) const override;

  const std::vector<PromptRow>& rows() const { return rows_; }
  const PromptRow& row_of(int64_t sample) const;
  std::string describe() const;  // "1,234 prompts of 56,789 tokens"
  std::string digest() const;

 private:
  std::vector<PromptRow> rows_;
  int64_t group_;
  std::optional<uint32_t> seed_;
  mutable int64_t epoch_ = -1;  // The one that `order_` is of.
  mutable std::vector<int32_t> order_;
};

}  // namespace megalith
