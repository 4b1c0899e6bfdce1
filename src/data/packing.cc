#include "data/packing.h"

#include <algorithm>
#include <map>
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
  std::vector<Example> examples;
  // The examples' indices, longest first. A row names places in this list, so shuffling equally
  // long examples in it deals them anew and leaves the packing as good as it was.
  std::vector<int32_t> by_length;
  std::vector<std::vector<int32_t>> rows;
  int64_t cut = 0, dropped = 0, divided = 0, longest = 0;
};

namespace {

using State = PackedExamples::State;

std::vector<int32_t> indices(size_t count) {
  std::vector<int32_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::vector<int32_t> longest_first(std::span<const int32_t> places) {
  std::vector<int32_t> order = indices(places.size());
  std::ranges::stable_sort(order, std::greater(), [&](int32_t i) { return places[i]; });
  return order;
}

void shuffle(std::span<int32_t> values, RandomKey key, uint32_t group) {
  for (size_t i = values.size(); i-- > 1;) {
    const auto words = draw(key, uint32_t(i), group, 0);
    std::swap(values[i], values[(uint64_t{words[0]} << 32 | words[1]) % (i + 1)]);
  }
}

Example part_of(const Example& example, int64_t first, int64_t places) {
  const int64_t end = std::min(first + places + 1, std::ssize(example.ids));
  return {{{example.ids.begin() + first, example.ids.begin() + end},
           {example.labels.begin() + first, example.labels.begin() + end}}};
}

void fit(Example example, State& state) {
  state.longest = std::max(state.longest, example.places());
  if (example.places() <= state.length) {
    state.examples.push_back(std::move(example));
  } else if (example.divisible) {
    ++state.divided;
    for (int64_t first = 0; first < example.places(); first += state.length)
      state.examples.push_back(part_of(example, first, state.length));
  } else if (Example start = part_of(example, 0, state.length); start.counted() > 0) {
    ++state.cut;
    state.examples.push_back(std::move(start));
  } else {
    ++state.dropped;
  }
}

class Rows final : public Dataset {
 public:
  Rows(std::shared_ptr<const State> state, const Serving& serving)
      : state_(std::move(state)),
        serving_(serving),
        rows_(std::min(std::ssize(state_->rows), serving.most_rows)) {}

  int64_t size() const override { return INT64_MAX; }
  int64_t samples_per_epoch() const override { return round_up(rows_, serving_.batch); }

  void read(int64_t index, const Sample& sample) const override {
    const int64_t length = state_->length;
    MEGALITH_CHECK(index >= 0 && std::ssize(sample.tokens) == length);
    const std::vector<int32_t> members = row_at(index);
    int32_t at = 0;
    for (const int32_t member : members) {
      const Example& example = state_->examples[member];
      for (int32_t i = 0; i < example.places(); ++i, ++at) {
        const int32_t label = example.labels[i + 1];
        sample.tokens[at] = example.ids[i];
        sample.labels[at] = std::max(label, 0);
        sample.positions[at] = i;
        sample.first_key[at] = at - i;
        sample.weights[at] = label == kIgnoredLabel ? 0 : 1;
      }
    }
    // Padding is kept apart, unless it is too little to be worth a mask.
    const bool plain =
        members.size() <= 1 && ((serving_.on_gpu && !state_->packs) || length - at <= length / 16);
    for (const int32_t padding = at; at < length; ++at) {
      sample.tokens[at] = sample.labels[at] = sample.positions[at] = 0;
      sample.first_key[at] = plain ? 0 : serving_.on_gpu ? padding : at;
      sample.weights[at] = 0;
    }
  }

 private:
  std::vector<int32_t> row_at(int64_t index) const {
    const int64_t row = index % samples_per_epoch();
    if (row >= rows_) return {};
    const std::lock_guard lock(mutex_);
    deal(serving_.seed ? index / samples_per_epoch() : 0);
    std::vector<int32_t> members = state_->rows[row_order_[row]];
    for (int32_t& member : members) member = dealt_[member];
    return members;
  }

  void deal(int64_t epoch) const {
    if (std::exchange(epoch_, epoch) == epoch) return;
    const RandomKey key{serving_.seed.value_or(0), uint32_t(epoch)};
    row_order_ = indices(state_->rows.size());
    shuffle(row_order_, key, 0);
    dealt_ = state_->by_length;
    const auto places = [&](size_t i) { return state_->examples[dealt_[i]].places(); };
    for (size_t first = 0, end = 0; first < dealt_.size(); first = end) {
      while (end < dealt_.size() && places(end) == places(first)) ++end;
      shuffle(std::span(dealt_).subspan(first, end - first), key, uint32_t(places(first)));
    }
  }

  const std::shared_ptr<const State> state_;
  const Serving serving_;
  const int64_t rows_;

  // The order of the epoch that was last asked for.
  mutable std::mutex mutex_;
  mutable int64_t epoch_ = -1;
  mutable std::vector<int32_t> row_order_, dealt_;
};

}  // namespace

std::vector<std::vector<int32_t>> pack(std::span<const int32_t> places, int64_t length) {
  std::vector<std::vector<int32_t>> rows;
  std::multimap<int64_t, size_t> rows_by_room;
  for (const int32_t i : longest_first(places)) {
    auto best = rows_by_room.lower_bound(places[i]);
    if (best == rows_by_room.end()) {
      best = rows_by_room.emplace(length, rows.size());
      rows.emplace_back();
    }
    const auto [room, row] = *best;
    rows_by_room.erase(best);
    rows[row].push_back(i);
    rows_by_room.emplace(room - places[i], row);
  }
  return rows;
}

bool packs_rows(const DataConfig& config) {
  return config.kind == DataKind::kExamples ? !config.examples.no_packing
                                            : config.documents.reset_attention;
}

int64_t length_for(const ExampleFiles& files, int64_t most, bool packs, bool on_gpu) {
  constexpr int64_t kTextPiece = 1024, kModest = 2048;
  std::vector<int32_t> places;
  for (const std::vector<Example>& split : files.splits) {
    for (const Example& example : split)
      places.push_back(int32_t(std::min(example.places(), example.divisible ? kTextPiece : most)));
  }
  std::ranges::sort(places);
  // Past a modest length, the longest hundredth is not worth the memory.
  const int64_t usual = places.at(places.size() * 99 / 100);
  const int64_t longest = std::min<int64_t>(places.back(), std::max(usual, kModest));
  const int64_t length = std::min(round_up(longest, on_gpu ? 128 : 64), most);
  if (!packs) return length;

  // Examples of much the same size can leave a third of each row empty, which longer rows mend.
  for (int32_t& size : places) size = int32_t(std::min<int64_t>(size, length));
  const auto cost = [&](int64_t row) { return double(std::ssize(pack(places, row)) * row); };
  const int64_t twice = 2 * length;
  return twice <= std::min(most, kModest) && cost(twice) < 0.9 * cost(length) ? twice : length;
}

PackedExamples::PackedExamples(std::vector<Example> examples, int64_t length, bool packs) {
  State state{.length = length, .packs = packs};
  for (Example& example : examples) fit(std::move(example), state);
  std::vector<int32_t> places;
  for (const Example& example : state.examples) places.push_back(int32_t(example.places()));
  state.by_length = longest_first(places);
  std::ranges::sort(places, std::greater());
  if (packs) {
    state.rows = pack(places, length);
  } else {
    for (const int32_t i : indices(places.size())) state.rows.push_back({i});
  }
  state_ = std::make_shared<const State>(std::move(state));
}

int64_t PackedExamples::rows() const { return std::ssize(state_->rows); }

const std::vector<Example>& PackedExamples::examples() const { return state_->examples; }

std::string PackedExamples::describe() const {
  int64_t places = 0;
  for (const Example& example : examples()) places += example.places();
  return fmt::format(
      "{}, in {} of {} (packing efficiency {:.1f}%)", megalith::describe(examples()),
      count_of(rows(), "row"), state_->length,
      100.0 * double(places) / double(std::max<int64_t>(1, rows()) * state_->length));
}

void PackedExamples::report(std::string_view split) const {
  const State& s = *state_;
  if (s.examples.empty()) {
    refuse(
        "no {} example reaches its answer within --seq-length {}, and the longest takes {}; raise "
        "it, or shorten the prompts",
        split, s.length, s.longest);
  }
  const int64_t too_long = s.cut + s.dropped + s.divided;
  info("{} data: {}{}", split, describe(), too_long == 0 ? "; none too long" : "");
  if (too_long == 0) return;
  std::vector<std::string> fates;
  for (const auto& [count, fate] : {std::pair(s.cut, "cut at the end"),
                                    {s.dropped, "dropped, since the prompt alone fills a row"},
                                    {s.divided, "divided, with no text lost"}}) {
    if (count > 0) fates.push_back(fmt::format("{} {}", human_count(count), fate));
  }
  info("{}{} {} example{} too long for --seq-length {} (the longest takes {}): {}",
       too_long > s.divided ? "warning: " : "", human_count(too_long), split,
       too_long == 1 ? " is" : "s are", s.length, s.longest, join(fates, "; "));
}

std::unique_ptr<Dataset> PackedExamples::serve(const Serving& serving) const {
  MEGALITH_CHECK(rows() > 0 && serving.most_rows > 0);
  return std::make_unique<Rows>(state_, serving);
}

}  // namespace megalith
