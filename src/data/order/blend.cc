#include "data/order/blend.h"

#include <cmath>
#include <numeric>

#include "base/log.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "data/cache/checksum_file.h"
#include "io/digest.h"

namespace megalith {
namespace {

// The extra fraction that Megatron builds of each part of a blend.
constexpr double kSurplus = 0.005;

SampleRequest request_for(int64_t samples, const DataContext& context) {
  return {samples, context.sequence_length, context.seed, context.ordering};
}

OrderShape shape_of(const Slice& slice, const SampleRequest& request) {
  return {slice.end - slice.begin, slice.tokens, request};
}

}  // namespace

int64_t samples_in_order(const Slice& slice, int64_t planned, const DataContext& context) {
  return shape_of(slice, request_for(planned, context)).samples;
}

BlendState first_blend_state(std::span<const Slice> slices, std::span<const double> weights,
                             int64_t samples, const DataContext& context) {
  BlendState state{.seed = context.seed, .sequence_length = context.sequence_length};
  const std::vector<double> given = normalised(weights);
  std::vector<double> shares;
  std::map<std::string, int> copies;
  for (size_t i = 0; i < slices.size(); ++i) {
    const Slice& slice = slices[i];
    if (!weights.empty() && given[i] == 0) continue;
    int64_t planned = samples;
    if (!weights.empty()) {
      const double share = double(samples) * shares.emplace_back(given[i]);
      planned = int64_t(std::ceil(
          (context.ordering == Ordering::kMegatron ? std::ceil(share) : share) * (1 + kSurplus)));
    } else if (slices.size() > 1) {
      planned = slice.samples_per_epoch(context.sequence_length);
      const int64_t size = samples_in_order(slice, planned, context);
      shares.push_back(double(size));
      state.period += size;
    } else {
      shares.push_back(1);
    }
    const std::string id = fmt::format("{}-{}-{}", slice.file->digest(), slice.begin, slice.end);
    state.sources.push_back(
        {.id = fmt::format("{}-{}", id, copies[id]++), .planned = std::max<int64_t>(planned, 1)});
  }
  // Megatron normalises weights twice, which can move the last bit.
  for (size_t i = 0; const double share : normalised(shares)) state.sources[i++].share = share;
  return state;
}

Blend::Blend(std::span<const Slice> slices, const BlendState& state, int64_t size,
             const DataContext& context)
    : WindowDataset(context), cursor_(state), size_(size), plain_passes_(state.plain_passes) {
  MEGALITH_CHECK(slices.size() == state.active());
  for (size_t i = 0; i < slices.size(); ++i) {
    const SampleRequest request = request_for(state.sources[i].planned, context);
    const OrderShape shape = shape_of(slices[i], request);
    const std::string key =
        fmt::format("{} {} {} {} {} {}", state.sources[i].id, length_, context.seed, shape.slots,
                    shape.first_slots, shape.samples);
    sources_.push_back({slices[i], request, shape, FileDigest::of(key).xxh3 + ".order"});
  }
  if (const int64_t bytes = order_bytes().to_build; bytes > available_memory()) {
    throw Error(
        Status::kRefused, cause::kHostOom,
        fmt::format("the order of {} samples takes {} of memory to build, and {} are free; "
                    "ask for fewer iterations or samples, or divide the largest data set",
                    human_count(size), human_bytes(bytes), human_bytes(available_memory())));
  }
}

int64_t Blend::samples_per_epoch() const {
  int64_t samples = 0;
  for (const Source& source : sources_) samples += source.slice.samples_per_epoch(length_);
  return samples;
}

// Each path is given below the folder that holds them all.
std::vector<std::string> Blend::source_names() const {
  std::vector<std::string> names;
  for (const Source& source : sources_) {
    const std::string& path = source.slice.path;
    names.push_back((fs::absolute(path) / "").lexically_normal().parent_path());
  }
  const auto [first, last] = std::ranges::minmax(names);
  const size_t common = std::ranges::mismatch(first, last).in1 - first.begin();
  const size_t folder = first.substr(0, common).rfind('/') + 1;
  std::map<std::string, int> copies;
  for (std::string& name : names) {
    name.erase(0, folder);
    if (const int count = ++copies[name]; count > 1) name += fmt::format("-{}", count);
  }
  return names;
}

OrderBytes Blend::order_bytes() const {
  OrderBytes bytes;
  for (const Source& source : sources_) {
    bytes.stored += source.shape.bytes();
    bytes.to_build = std::max(bytes.to_build,
                              source.shape.bytes() + 4 * (source.slice.end - source.slice.begin));
  }
  return bytes;
}

SampleOrder Blend::Source::build(std::atomic<int64_t>* done) const {
  std::vector<int32_t> lengths(slice.end - slice.begin);
  for (int64_t i = 0; i < std::ssize(lengths); ++i)
    lengths[i] = slice.file->length(slice.begin + i);
  slice.file->require_unchanged();
  return megatron_order(lengths, request, done);
}

// A new time may only mean that another job which shares the cache has replaced the file.
bool Blend::Source::is_damaged() const {
  const FileWatch::Change change = watch->change();
  if (change != FileWatch::Change::kNewTime) return change != FileWatch::Change::kNone;
  return !watch->accept_new_time([&] {
    const SampleOrder order = build(nullptr);
    const std::string_view stored = mapped.value().bytes();
    return stored.starts_with(as_chars(std::span(order.starts))) &&
           stored.ends_with(as_chars(std::span(order.sequences)));
  });
}

void Blend::use_cache(DataCache& cache, int threads) {
  const OrderBytes bytes = order_bytes();
  const int64_t at_once = available_memory() / cache.ranks_on_node() / bytes.to_build;
  DataCache::Work work{.label = "shuffling documents and samples:",
                       .threads = int(std::clamp<int64_t>(at_once, 1, threads))};
  std::vector<fs::path> paths;
  for (const Source& source : sources_) {
    if (bytes.stored < DataCache::kWorthKeeping) break;
    work.sizes.push_back(source.shape.entries());
    paths.push_back(cache.path_of(source.file_name));
  }
  work.is_done = [&](size_t i) {
    std::error_code missing;
    return fs::file_size(paths[i], missing) == uintmax_t(sources_[i].shape.bytes()) &&
           matches_checksum({paths[i]});
  };
  work.run = [&](size_t i, std::atomic<int64_t>& done) {
    const SampleOrder order = sources_[i].build(&done);
    ScratchFile file(paths[i]);
    file.append(as_chars(std::span(order.starts)));
    file.append(as_chars(std::span(order.sequences)));
    file.sync();
    file.rename_to_destination();
    write_checksum({paths[i]});
  };
  cache.build(work);
  for (size_t i = 0; i < paths.size(); ++i) {
    if (work.is_done(i))
      sources_[i].watch = std::make_unique<FileWatch>(sources_[i].mapped.emplace(paths[i]));
  }
  if (!paths.empty() && !cache.is_temporary()) {
    info("the order of {} samples takes {}, and is kept in {}", human_count(size_),
         human_bytes(bytes.stored), cache.options().folder.string());
  }
}

int64_t Blend::read_window(int64_t index, std::span<int32_t> window) const {
  const auto [which, sample] = cursor_.pick(index);
  const Source& source = sources_[which];
  const int64_t size = source.shape.samples, pass = sample / size;
  int64_t at = sample % size;
  if (pass >= plain_passes_) at = permuted(at, size, uint64_t(pass) << 32 | source.request.seed);
  // GPT-NeoX never serves the last sample, and repeats the first in its place.
  if (source.request.ordering == Ordering::kNeox && sample == size - 1 &&
      sample < source.request.samples)
    at = 0;

  if (!source.mapped && source.own.starts.empty()) source.own = source.build(nullptr);
  using Start = SampleOrder::Start;
  const Start* starts = source.mapped
                            ? reinterpret_cast<const Start*>(source.mapped->bytes().data())
                            : source.own.starts.data();
  const int32_t* sequences =
      source.mapped ? reinterpret_cast<const int32_t*>(starts + size) : source.own.sequences.data();
  const Slice& slice = source.slice;
  auto slot = int64_t(starts[at].slot), offset = int64_t(starts[at].offset);
  std::span rest = window;
  for (; !rest.empty() && slot < source.shape.slots; ++slot, offset = 0) {
    const int64_t sequence = slice.begin + sequences[slot];
    if (sequence < slice.begin || sequence >= slice.end || offset > slice.file->length(sequence))
      break;
    rest = fill(rest, *slice.file, sequence, offset);
  }
  slice.file->require_unchanged();
  if (source.mapped && (!rest.empty() || source.is_damaged()))
    fail("{} is damaged; delete it, and start again", source.mapped->path().string());
  MEGALITH_CHECK(rest.empty());
  return std::ssize(window);
}

}  // namespace megalith
