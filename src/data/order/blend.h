// Shuffled samples from one data set or several, in Megatron's order.
#pragma once

#include "data/cache/data_cache.h"
#include "data/datasets.h"
#include "data/order/blend_state.h"
#include "io/file_watch.h"

namespace megalith {

// An order holds whole epochs, so it may have more samples than were planned.
int64_t samples_in_order(const Slice& slice, int64_t planned, const DataContext& context);

// The state in which Megatron would begin to serve `samples` of these slices. Without weights, an
// epoch of each is mixed by size.
BlendState first_blend_state(std::span<const Slice> slices, std::span<const double> weights,
                             int64_t samples, const DataContext& context);

// What the sources' orders take.
struct OrderBytes {
  int64_t stored = 0;    // All of them. Ranks map them from the cache.
  int64_t to_build = 0;  // The memory for the largest, while it is built.
};

// It has no end: a source that is used up begins another pass.
class Blend final : public WindowDataset {
 public:
  // There is a slice for each source of `state` that has a share.
  Blend(std::span<const Slice> slices, const BlendState& state, int64_t size,
        const DataContext& context);

  int64_t size() const override { return size_; }
  int64_t samples_per_epoch() const override;
  std::vector<std::string> source_names() const override;
  size_t source_of(int64_t index) const override { return cursor_.pick(index).source; }

  const BlendState& state_at(int64_t index) const { return cursor_.seek(index); }
  OrderBytes order_bytes() const;
  // Builds the orders that the cache lacks, and maps them. Without this call, each is built in
  // memory when it is first read.
  void use_cache(DataCache& cache, int threads);

 private:
  struct Source {
    Slice slice;
    SampleRequest request;
    OrderShape shape;
    std::string file_name;

    SampleOrder build(std::atomic<int64_t>* done) const;
    bool is_damaged() const;

    mutable SampleOrder own;
    std::optional<MappedFile> mapped;  // `starts`, and then `sequences`.
    std::unique_ptr<FileWatch> watch;  // Of `mapped`.
  };

  int64_t read_window(int64_t index, std::span<int32_t> window) const override;

  std::vector<Source> sources_;
  mutable BlendCursor cursor_;
  int64_t size_, plain_passes_;
};

}  // namespace megalith
