#include "model/cache/kv_cache.h"

#include <numeric>
#include <utility>

#include "base/strings.h"

namespace megalith {

double Compression::overall() const {
  const int64_t kept = std::accumulate(entries.begin(), entries.end(), int64_t{0});
  return kept > 0 ? double(tokens * std::ssize(entries)) / double(kept) : 1;
}

std::vector<double> Compression::by_layer() const {
  std::vector<double> ratios;
  ratios.reserve(entries.size());
  for (const int64_t kept : entries) ratios.push_back(kept > 0 ? double(tokens) / double(kept) : 1);
  return ratios;
}

Compression& Compression::operator+=(const Compression& other) {
  tokens += other.tokens;
  entries.resize(other.entries.size());
  std::ranges::transform(entries, other.entries, entries.begin(), std::plus());
  return *this;
}

KvCache::KvCache(const Model& model, const CacheOptions& options)
    : queue_(model.workspace().queue()),
      layout_(model.spec()),
      most_tokens_(options.positions),
      max_pages_(ceil_div(options.positions, PagedCache::kPage)),
      positions_(model.positions()),
      is_recurrent_(model.spec().count_delta_nets() > 0),
      tokens_(options.slots),
      held_(options.slots, std::vector<int64_t>(groups())),
      first_rotary_row_(options.slots),
      changed_(options.slots) {
  Workspace& workspace = model.workspace();
  Arena& state = options.arena_in(workspace);
  const int64_t block_bytes = layout_.block_size() * size_of(model.type());
  const int64_t most_pages =
      std::ranges::max(layout_.groups, {}, &PageLayout::Group::per_block).per_block;
  blocks_ = std::min({options.slots * blocks_for(options.positions),
                      options.bytes.value_or(INT64_MAX) / block_bytes, INT32_MAX / most_pages});
  if (blocks_ < groups()) {
    refuse("a cache of {} holds no token of this model; raise --cache-size to {} or more",
           human_bytes(blocks_ * block_bytes), human_bytes(groups() * block_bytes));
  }
  table_ = state.take(DType::kI32, {options.slots * max_pages_, layout_.heads});
  host_table_ = workspace.host.take_like(table_);
  view_.dmc = options.dmc;
  if (options.dmc) {
    view_.counts = state.take(DType::kI32, {options.slots * layout_.heads, 2});
    view_.rings = state.take(DType::kF32, {options.slots * layout_.heads * options.dmc->ring_rows(),
                                           2 * layout_.width + 1});
    host_counts_ = workspace.host.take_like(view_.counts);
    state_bytes_ = view_.rings.bytes();
  }
  pool_ = state.take(model.type(), blocks_ * layout_.block_size());
  take_layers(model, state);
  if (const std::optional<RotarySpec> rotary = model.spec().first_rotary();
      rotary && !options.in_training)
    short_positions_ = rotary_rows(*rotary, positions_) - positions_;
}

void KvCache::take_layers(const Model& model, Arena& state) {
  for (const LayerSpec& layer : model.spec().blocks) {
    LayerCache cache;
    if (const std::optional<DeltaNetSpec>& net = layer.delta_net) {
      cache.history = state.take(model.type(), {slots() * net->taps, net->qkv_width()});
      cache.states =
          state.take(DType::kF32, {slots() * net->value_heads * net->key_size, net->value_size});
      state_bytes_ += cache.history.bytes() + cache.states.bytes();
    } else {
      const int64_t size = layer.attention.heads.size;
      cache.pages = {pool_.as(pool_.type(), {pool_.size() / size, size}), table_, max_pages_,
                     layout_.first_head[layers_.size()]};
    }
    layers_.push_back(cache);
  }
}

int64_t KvCache::entries(int slot, int64_t group) const {
  if (!merges() || tokens_[slot] == 0) return tokens_[slot];
  const int64_t kv = groups() / std::ssize(layers_);
  return host_counts_.host<int32_t>()[2 * ((group / kv * slots() + slot) * kv + group % kv)];
}

Compression KvCache::compression(int slot) const {
  const int64_t kv = merges() ? groups() / std::ssize(layers_) : 1;
  Compression result{tokens_[slot] * kv, std::vector<int64_t>(layers_.size())};
  for (int64_t head = 0; head < kv * std::ssize(layers_); ++head)
    result.entries[head / kv] += entries(slot, head);
  return result;
}

int32_t& KvCache::cell(int slot, int64_t head, int64_t page) const {
  return host_table_.host<int32_t>()[(slot * max_pages_ + page) * layout_.heads + head];
}

int32_t KvCache::take_block() {
  if (returned_.empty()) {
    returned_.push(int32_t(holders_.size()));
    holders_.push_back(0);
  }
  const int32_t block = returned_.top();
  returned_.pop();
  holders_[block] = 1;
  ++used_;
  return block;
}

int32_t KvCache::block_at(int slot, int64_t group, int64_t page) const {
  const auto& [heads, per_block] = layout_.groups[group];
  return int32_t(cell(slot, heads[0], page) / per_block);
}

bool KvCache::reserve(int slot, int64_t count) {
  MEGALITH_CHECK(tokens_[slot] + count <= max_pages_ * PagedCache::kPage);
  std::vector<int64_t>& held = held_[slot];
  const auto lacks = [&](int64_t group) {
    return ceil_div(entries(slot, group) + count, PagedCache::kPage) - held[group];
  };
  int64_t missing = 0;
  for (int64_t group = 0; group < groups(); ++group) missing += std::max<int64_t>(0, lacks(group));
  if (missing > free_blocks()) return false;

  // Blocks are dealt to the groups in rounds, so that those most likely to be used are the lowest.
  Span& changed = changed_[slot];
  for (int64_t group = 0; missing > 0; group = (group + 1) % groups()) {
    if (lacks(group) <= 0) continue;
    const int64_t page = held[group]++;
    auto next = int32_t(take_block() * layout_.groups[group].per_block);
    for (const int64_t head : layout_.groups[group].heads) cell(slot, head, page) = next++;
    changed = {changed.empty() ? page : std::min(changed.first, page),
               std::max(changed.end, page + 1)};
    --missing;
  }
  return true;
}

void KvCache::set_length(int slot, int64_t length) {
  const int64_t first_row = rotary_row_for(length);
  if (std::exchange(first_rotary_row_[slot], first_row) != first_row) rewind(slot, 0);
}

CacheView KvCache::begin(TokenSlots token_slots) {
  for (int slot = 0; slot < slots(); ++slot) {
    const Span changed = std::exchange(changed_[slot], {});
    if (changed.empty()) continue;
    const int64_t first = slot * max_pages_ + changed.first;
    queue_.run(
        op::Copy{host_table_.slice(first, changed.size()), table_.slice(first, changed.size())});
  }
  view_.layers = layers_;
  view_.token_slots = token_slots;
  return view_;
}

void KvCache::end() const {
  if (merges()) queue_.run(op::Copy{view_.counts, host_counts_});
}

void KvCache::trim(int slot) {
  for (int64_t group = 0; group < groups(); ++group) {
    const int64_t needed = ceil_div(entries(slot, group), PagedCache::kPage);
    for (int64_t& held = held_[slot][group]; held > needed;) {
      const int32_t block = block_at(slot, group, --held);
      if (--holders_[block] > 0) continue;
      returned_.push(block);
      --used_;
    }
  }
}

void KvCache::advance(std::span<const DecodeInput> feeds) {
  for (const DecodeInput& feed : feeds) {
    tokens_[feed.slot] += std::ssize(feed.tokens);
    trim(feed.slot);
  }
  peak_ = std::max(peak_, used_);
}

void KvCache::check_last_pages(const Model& model) const {
  // Our own kernel, which takes fp32 and DMC, has 64-bit offsets. A tiny cache needs no check.
  if (model.type() == DType::kF32 || merges() || max_pages_ == 1) return;
  Arena& arena = model.workspace().activations;
  const std::vector<LayerSpec>& blocks = model.spec().blocks;
  const auto first =
      std::ranges::find_if(blocks, [](const LayerSpec& layer) { return !layer.delta_net; });
  const Heads heads = first->attention.heads;
  const int64_t pages = blocks_ * layout_.width / heads.size;
  for (int64_t head = 0; head < heads.kv; ++head) cell(0, head, 0) = int32_t(pages - 1 - head);
  queue_.run(op::Copy{host_table_.slice(0, 1), table_.slice(0, 1)});

  // A prompt and a single token take different kernels. Any mean of equal values is that value.
  constexpr float kValue = 0.75F;
  constexpr int32_t kSlots[] = {0, 0}, kIndices[] = {0, 1};
  for (const int64_t tokens : {2, 1}) {
    const Arena::Scope scope(arena);
    const auto on_host = [&](const int32_t* ids) {
      return ConstTensor::on_host(ids, DType::kI32, tokens);
    };
    const Tensor slots = arena.take(DType::kI32, tokens), indices = arena.take_like(slots);
    const Tensor qkv = arena.take(model.type(), {tokens, heads.qkv_width()});
    const Tensor out = arena.take(qkv.type(), {tokens, heads.query_width()});
    std::vector<uint16_t> got(out.size());
    queue_.run(op::Copy{on_host(kSlots), slots});
    queue_.run(op::Copy{on_host(kIndices), indices});
    queue_.run(op::Fill{qkv, kValue});
    queue_.run(op::CachedAttention{heads,
                                   first->attention.window,
                                   {slots, indices, on_host(kSlots)},
                                   {},
                                   qkv,
                                   layers_[first - blocks.begin()].pages,
                                   out,
                                   float(first->attention.soft_cap)});
    queue_.run(op::Copy{out, Tensor::on_host(got.data(), out.type(), out.shape())});
    queue_.wait();
    const auto widen = out.type() == DType::kBF16 ? from_bf16 : from_f16;
    if (std::ranges::all_of(got, [&](uint16_t x) { return std::abs(widen(x) - kValue) < 0.01F; }))
      continue;
    refuse(
        "the start-up check failed: attention misreads the end of a cache of {}; add "
        "--attention-backend unfused or lower --cache-size, and please report this",
        human_bytes(capacity_bytes()));
  }
}

void KvCache::rewind(int slot, int64_t count) {
  if (count >= tokens_[slot]) return;
  if (merges() || is_recurrent_) count = 0;
  const int64_t page = count / PagedCache::kPage;
  tokens_[slot] =
      count > 0 && holders_[block_at(slot, 0, page)] > 1 ? page * PagedCache::kPage : count;
  trim(slot);
}

int64_t KvCache::shareable(int from, int64_t length, int64_t count) const {
  if (merges() || is_recurrent_ || first_rotary_row_[from] != rotary_row_for(length)) return 0;
  return count / PagedCache::kPage * PagedCache::kPage;
}

void KvCache::share(int from, int to, int64_t count) {
  MEGALITH_CHECK(tokens_[to] == 0 && count <= tokens_[from] && count % PagedCache::kPage == 0);
  const int64_t pages = count / PagedCache::kPage;
  for (int64_t page = 0; page < pages; ++page) {
    std::copy_n(&cell(from, 0, page), layout_.heads, &cell(to, 0, page));
    for (int64_t group = 0; group < groups(); ++group) ++holders_[block_at(to, group, page)];
  }
  std::ranges::fill(held_[to], pages);
  tokens_[to] = count;
  first_rotary_row_[to] = first_rotary_row_[from];
  changed_[to] = {0, pages};
}

}  // namespace megalith
