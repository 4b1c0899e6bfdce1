#include "data/datasets.h"

#include <numeric>
#include <random>

#include "base/error.h"

namespace megalith {
namespace {

class InOrder final : public WindowDataset {
 public:
  InOrder(std::vector<Slice> slices, const DataContext& context)
      : WindowDataset(context), slices_(std::move(slices)) {
    int64_t offset = 0, tokens = 0;
    for (size_t slice = 0; slice < slices_.size(); ++slice) {
      for (int64_t sequence = slices_[slice].begin; sequence < slices_[slice].end; ++sequence) {
        const int64_t length = slices_[slice].file->length(sequence);
        for (; offset < length; offset += length_) starts_.push_back({slice, sequence, offset});
        offset -= length;
        tokens += length;
      }
    }
    if (tokens > 0 && (tokens - 1) % length_ == 0) starts_.pop_back();  // It would have no label.
  }

  int64_t size() const override { return std::ssize(starts_); }
  int64_t samples_per_epoch() const override { return size(); }

 private:
  struct Place {
    size_t slice;
    int64_t sequence, offset;
  };

  int64_t read_window(int64_t index, std::span<int32_t> window) const override {
    auto [slice, sequence, offset] = starts_.at(index);
    std::span rest = window;
    while (!rest.empty() && slice < slices_.size()) {
      if (sequence < slices_[slice].end) {
        rest = fill(rest, *slices_[slice].file, sequence++, offset);
        offset = 0;
      } else if (++slice < slices_.size()) {
        sequence = slices_[slice].begin;
      }
    }
    for (size_t read = starts_[index].slice; read <= slice && read < slices_.size(); ++read)
      slices_[read].file->require_unchanged();
    return std::ssize(window) - std::ssize(rest);
  }

  std::vector<Slice> slices_;
  std::vector<Place> starts_;
};

class Mock final : public WindowDataset {
 public:
  Mock(Split split, int64_t size, const DataContext& context)
      : WindowDataset(context), split_(split), size_(size), seed_(context.seed) {}

  int64_t size() const override { return size_; }
  int64_t samples_per_epoch() const override { return size_; }

 private:
  int64_t read_window(int64_t index, std::span<int32_t> window) const override {
    std::seed_seq key{seed_, uint32_t(split_), uint32_t(index), uint32_t(index >> 32)};
    std::mt19937 random(key);
    uint64_t id = random();
    for (int32_t& token : window) {
      id = (random() % 16 == 0 ? random() : id + 1) % vocab_size_;
      token = static_cast<int32_t>(id);
    }
    return std::ssize(window);
  }

  Split split_;
  int64_t size_;
  uint32_t seed_;
};

}  // namespace

void WindowDataset::read(int64_t index, const Sample& sample) const {
  MEGALITH_CHECK(index >= 0 && std::ssize(sample.tokens) == length_);
  std::vector<int32_t> window(length_ + 1);
  const int64_t labels = read_window(index, window) - 1;
  std::copy_n(window.begin(), length_, sample.tokens.begin());
  std::copy_n(window.begin() + 1, length_, sample.labels.begin());
  std::iota(sample.positions.begin(), sample.positions.end(), 0);
  std::ranges::fill(sample.first_key, 0);
  std::ranges::fill(sample.weights.first(labels), 1.0f);
  std::ranges::fill(sample.weights.subspan(labels), 0.0f);
  // An end token belongs to the document that it ends.
  for (int32_t i = 0, start = 0; rules_.any() && i < length_; ++i) {
    if (rules_.reset_positions) sample.positions[i] = i - start;
    if (rules_.reset_attention) sample.first_key[i] = start;
    if (sample.tokens[i] != rules_.end_token) continue;
    if (rules_.mask_loss) sample.weights[i] = 0;
    start = i + 1;
  }
}

std::span<int32_t> WindowDataset::fill(std::span<int32_t> ids, const TokenFile& file,
                                       int64_t sequence, int64_t offset) const {
  const int64_t count = std::clamp<int64_t>(file.length(sequence) - offset, 0, std::ssize(ids));
  try {
    file.read(sequence, offset, ids.first(count), vocab_size_);
  } catch (...) {
    file.require_unchanged();  // A file that has changed would explain the bad id.
    throw;
  }
  return ids.subspan(count);
}

std::unique_ptr<Dataset> make_in_order(std::vector<Slice> slices, const DataContext& context) {
  return std::make_unique<InOrder>(std::move(slices), context);
}

std::unique_ptr<Dataset> make_mock(Split split, int64_t size, const DataContext& context) {
  return std::make_unique<Mock>(split, size, context);
}

}  // namespace megalith
