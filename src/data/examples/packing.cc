#include "data/examples/packing.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/log.h"
#include "base/philox.h"
#include "base/strings.h"

namespace megalith {

struct PackedExamples::State {
  int64_t length = 0;
  bool packs = false;
  ExampleList examples;
  // The examples' indices, longest first. Rows refer to positions in this list, so shuffling
  // examples of equal length reassigns them without changing the quality of the packing.
  std::vector<int32_t> by_length;
  Packing packing;
  int64_t cut = 0, left_out = 0, divided = 0;
  ExampleRef longest;
};

namespace {

using State = PackedExamples::State;

std::vector<int32_t> indices(size_t count) {
  std::vector<int32_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::vector<int32_t> longest_first(const std::vector<ExampleRef>& refs) {
  std::vector<uint64_t> keys(refs.size());
  for (size_t i = 0; i < refs.size(); ++i)
    keys[i] = uint64_t(INT32_MAX - refs[i].input_length) << 32 | i;
  std::ranges::sort(keys);
  return {keys.begin(), keys.end()};  // Their low halves.
}

void fit(ExampleRef ref, LongExamples policy, State& state) {
  ExampleList& examples = state.examples;
  if (ref.input_length > state.longest.input_length) state.longest = ref;
  if (ref.input_length <= state.length) return examples.refs.push_back(ref);
  const auto length = int32_t(state.length);
  if (examples.is_divisible(ref)) {
    ++state.divided;
    const int32_t first_counted = ref.input_length - ref.counted;  // Past its leading BOS.
    for (int32_t first = 0; first < ref.input_length; first += length) {
      const int32_t input_length = std::min(length, ref.input_length - first);
      const int32_t counted = input_length - std::clamp(first_counted - first, 0, input_length);
      examples.refs.push_back({ref.file, ref.index, first, input_length, counted});
    }
    return;
  }
  ref.input_length = length;
  ref.counted = policy == LongExamples::kTruncate ? int32_t(examples.read(ref).counted()) : 0;
  ++(ref.counted > 0 ? state.cut : state.left_out);
  if (ref.counted > 0) examples.refs.push_back(ref);
}

class Rows final : public Dataset {
 public:
  Rows(std::shared_ptr<const State> state, const BatchingOptions& options)
      : state_(std::move(state)),
        options_(options),
        rows_(std::min(state_->packing.rows(), options.most_rows)) {}

  int64_t size() const override { return INT64_MAX; }
  int64_t samples_per_epoch() const override { return round_up(rows_, options_.batch); }

  void read(int64_t index, const Sample& sample) const override {
    const int64_t length = state_->length;
    MEGALITH_CHECK(index >= 0 && std::ssize(sample.tokens) == length);
    const std::vector<int32_t> members = row_at(index);
    int32_t at = 0;
    for (const int32_t member : members) {
      const ExampleRef& ref = state_->examples.refs[member];
      const std::vector<Example> examples = state_->examples.read_all(ref);
      if (examples.size() == 2 && sample.pairs)
        sample.pairs->push_back(
            {member, at, at + int32_t(examples[0].input_length()), at + ref.input_length});
      for (const Example& example : examples) {
        for (int32_t i = 0; i < example.input_length(); ++i, ++at) {
          const float weight = example.weights[i + 1];
          sample.tokens[at] = example.ids[i];
          sample.labels[at] = weight > 0 ? example.label(i + 1) : 0;
          sample.positions[at] = i;
          sample.first_key[at] = at - i;
          sample.weights[at] = weight;
        }
      }
    }
    // Padding is masked off, unless there is too little of it to be worth a mask.
    const bool plain = members.size() <= 1 && !state_->examples.has_pairs &&
                       ((options_.on_gpu && !state_->packs) || length - at <= length / 16);
    pad_row(sample, at,
            plain             ? Padding::kUnmasked
            : options_.on_gpu ? Padding::kOneDocument
                              : Padding::kEachAlone);
  }

 private:
  std::vector<int32_t> row_at(int64_t index) const {
    const int64_t row = index % samples_per_epoch();
    if (row >= rows_) return {};
    const std::lock_guard lock(mutex_);
    deal(options_.seed ? index / samples_per_epoch() : 0);
    std::vector<int32_t> members;
    for (const int32_t place : state_->packing.row(row_order_[row]))
      members.push_back(dealt_[place]);
    return members;
  }

  void deal(int64_t epoch) const {
    if (std::exchange(epoch_, epoch) == epoch) return;
    const RandomKey key{options_.seed.value_or(0), uint32_t(epoch)};
    row_order_ = indices(state_->packing.rows());
    shuffle(row_order_, key, 0);
    dealt_ = state_->by_length;
    const auto input_length = [&](size_t i) {
      return state_->examples.refs[dealt_[i]].input_length;
    };
    for (size_t first = 0, end = 0; first < dealt_.size(); first = end) {
      while (end < dealt_.size() && input_length(end) == input_length(first)) ++end;
      shuffle(std::span(dealt_).subspan(first, end - first), key, uint32_t(input_length(first)));
    }
  }

  const std::shared_ptr<const State> state_;
  const BatchingOptions options_;
  const int64_t rows_;

  // The order of the epoch that was last asked for.
  mutable std::mutex mutex_;
  mutable int64_t epoch_ = -1;
  mutable std::vector<int32_t> row_order_, dealt_;
};

}  // namespace

int64_t length_for(const ExampleSplits& splits, const LengthRules& rules) {
  const auto piece = int32_t(std::min<int64_t>(1024, rules.most));  // Of text that is divided.
  std::vector<int32_t> lengths;
  for (const ExampleList& list : splits.lists) {
    for (const ExampleRef& ref : list.refs)
      lengths.push_back(ref.input_length > piece && list.is_divisible(ref) ? piece
                                                                           : ref.input_length);
  }
  return row_length(std::move(lengths), rules);
}

PackedExamples::PackedExamples(ExampleList examples, int64_t length, const ExampleRules& rules) {
  State state{.length = length,
              .packs = !rules.no_packing,
              .examples = {examples.files, {}, examples.has_pairs}};
  state.examples.refs.reserve(examples.refs.size());
  for (const ExampleRef& ref : examples.refs) fit(ref, rules.long_examples, state);
  examples = {};
  const std::vector<ExampleRef>& refs = state.examples.refs;
  if (std::ssize(refs) > kMostExamples) {
    refuse("--seq-length {} divides the text into more than {} examples; raise it", length,
           human_count(kMostExamples));
  }
  state.by_length = longest_first(refs);
  if (state.packs) {
    std::vector<int32_t> lengths(refs.size());
    std::ranges::transform(state.by_length, lengths.begin(),
                           [&](int32_t i) { return refs[i].input_length; });
    state.packing = best_fit(lengths, length);
  } else {
    state.packing = {indices(refs.size()), indices(refs.size() + 1)};
  }
  state_ = std::make_shared<const State>(std::move(state));
}

int64_t PackedExamples::rows() const { return state_->packing.rows(); }

const ExampleList& PackedExamples::examples() const { return state_->examples; }

int64_t PackedExamples::left_out() const { return state_->left_out; }

// A checkpoint stores these words, and a resume compares them.
std::string PackedExamples::describe() const {
  const int64_t count = std::ssize(examples().refs);
  int64_t input_tokens = 0, counted = 0;
  for (const ExampleRef& ref : examples().refs)
    input_tokens += ref.input_length, counted += ref.counted;
  return fmt::format(
      "{}, {} tokens, {} counted, in {} of {} (packing efficiency {:.1f}%)",
      count_of(count, examples().has_pairs ? "pair" : "example"),
      human_count(input_tokens + (examples().has_pairs ? 2 : 1) * count), human_count(counted),
      count_of(rows(), "row"), state_->length,
      100.0 * double(input_tokens) / double(std::max<int64_t>(1, rows()) * state_->length));
}

void PackedExamples::report(std::string_view split) const {
  const State& s = *state_;
  const int64_t too_long = s.cut + s.left_out + s.divided;
  if (rows() > 0) info("{} data: {}{}", split, describe(), too_long == 0 ? "; none too long" : "");
  if (too_long == 0) return;
  std::vector<std::string> outcomes;
  for (const auto& [count, outcome] : {std::pair(s.cut, "cut at the end"),
                                       {s.left_out, "left out whole"},
                                       {s.divided, "divided, with no text lost"}}) {
    if (count > 0) outcomes.push_back(fmt::format("{} {}", human_count(count), outcome));
  }
  const std::string message =
      fmt::format("{} {} example{} too long for --seq-length {} (the longest, {}, takes {}): {}",
                  human_count(too_long), split, too_long == 1 ? " is" : "s are", s.length,
                  s.examples.place(s.longest), s.longest.input_length, join(outcomes, "; "));
  too_long > s.divided ? log_warning("data-left-out", message) : log_line(message);
}

void PackedExamples::require_some(std::string_view split) const {
  if (rows() > 0) return;
  refuse(
      "no {} example fits in --seq-length {}, and the longest takes {}; raise it if the model's "
      "context allows, or shorten the examples",
      split, state_->length, state_->longest.input_length);
}

std::unique_ptr<Dataset> PackedExamples::serve(const BatchingOptions& options) const {
  MEGALITH_CHECK(rows() > 0 && options.most_rows > 0);
  return std::make_unique<Rows>(state_, options);
}

}  // namespace megalith
