// The page allocator of a PagedCache: the host's record of which pages each head of each sequence
// holds.
// With DMC only the device knows how many entries a pass adds. So a pass is given pages for the
// most that it can add, and returns those that it did not use.
// Layers with Gated DeltaNet have no pages, but a state of fixed size for each slot.
#pragma once

#include <queue>

#include "model/cache/page_layout.h"
#include "model/model.h"

namespace megalith {

struct CacheOptions {
  int64_t slots = 1;      // How many sequences the cache holds at once.
  int64_t positions = 0;  // The length of the longest sequence.
  // The size of the page pool. It defaults to, and is capped at, what full slots would need.
  std::optional<int64_t> bytes;
  std::optional<Dmc> dmc;
  // For generating between the steps of a training run. The cache then lies where the steps keep
  // their activations, and LongRoPE rotates every sequence as those steps do.
  bool in_training = false;
  // The most labels in a pass. If it is 0, the decoder gives no log-probabilities.
  int64_t max_labels = 0;
  bool takes_biases = false;  // Whether sampling may have a logit bias.

  Arena& arena_in(Workspace& workspace) const {
    return in_training ? workspace.activations : workspace.state;
  }
};

// DMC's compression ratio: tokens seen against cache entries kept, both counted for each key head.
struct Compression {
  int64_t tokens = 0;            // In each layer.
  std::vector<int64_t> entries;  // By layer.

  double overall() const;
  std::vector<double> by_layer() const;
  Compression& operator+=(const Compression& other);
};

// Tokens that continue the sequence in a slot.
struct DecodeInput {
  int slot = 0;
  std::span<const int32_t> tokens;
  // Optional. The default is each token's index in its sequence.
  std::span<const int32_t> positions;
  bool wants_logits = true;
  // Known tokens whose log-probabilities are wanted. They follow the last few of `tokens`, not
  // counting the very last if that wants logits.
  std::span<const int32_t> labels;
};

// Allocates and frees the cache's pages as sequences grow and end.
class KvCache {
 public:
  KvCache(const Model& model, const CacheOptions& options);

  int slots() const { return int(tokens_.size()); }
  int64_t most_tokens() const { return most_tokens_; }  // In one slot.
  int64_t tokens(int slot) const { return tokens_[slot]; }
  Compression compression(int slot) const;
  bool merges() const { return view_.dmc.has_value(); }

  // These count the blocks of a PageLayout.
  int64_t free_blocks() const { return blocks_ - used_; }
  int64_t blocks_for(int64_t entries) const {
    return groups() * ceil_div(entries, PagedCache::kPage);
  }
  int64_t block_bytes() const { return pool_.bytes() / blocks_; }
  int64_t capacity_bytes() const { return pool_.bytes(); }
  // The peak memory in use between passes, including the states of DMC and of Gated DeltaNet.
  int64_t peak_bytes() const { return peak_ * block_bytes() + state_bytes_; }

  // Says how long the slot's sequence is now, with the tokens that are still to be read. LongRoPE
  // rotates short and long sequences differently, so the slot is emptied if that changes.
  void set_length(int slot, int64_t length);
  // What to add to a position to find its row in the rotary tables.
  int64_t first_rotary_row(int slot) const { return first_rotary_row_[slot]; }

  // For each pass, call reserve() for every sequence, then begin(), run the layers, call end(),
  // wait for the queue, and call advance(). If too few pages are free, reserve() takes none and
  // returns false.
  bool reserve(int slot, int64_t count);
  CacheView begin(TokenSlots token_slots);
  void end() const;
  void advance(std::span<const DecodeInput> feeds);

  // Part of a GPU's start-up check; the cache must be empty. The miniature model's pool is too
  // small to expose a kernel whose offsets overflow 32 bits, so this runs attention on the last
  // pages of the real pool.
  void check_last_pages(const Model& model) const;

  // Keeps at most the first `count` tokens. Merged entries cannot be separated again, nor can a
  // recurrent state, so with those it keeps all or none. A shared page is kept whole or not at all.
  void rewind(int slot, int64_t count);

  // How many of the first `count` tokens of the sequence in `from` a sequence of this length could
  // share. Only full pages are shared, so neither sequence ever writes to one.
  int64_t shareable(int from, int64_t length, int64_t count) const;
  // Starts the sequence of an empty slot with that many of another's tokens.
  void share(int from, int to, int64_t count);

 private:
  int64_t groups() const { return std::ssize(layout_.groups); }
  // With DMC, each head of each layer is a group.
  int64_t entries(int slot, int64_t group) const;
  int32_t& cell(int slot, int64_t head, int64_t page) const;
  int32_t take_block();
  int32_t block_at(int slot, int64_t group, int64_t page) const;
  int64_t rotary_row_for(int64_t length) const {
    return length <= short_positions_ ? positions_ : 0;
  }
  void take_layers(const Model& model, Arena& state);
  void trim(int slot);

  Queue& queue_;
  PageLayout layout_;
  int64_t most_tokens_, max_pages_, short_positions_ = 0, positions_;
  bool is_recurrent_;
  std::vector<LayerCache> layers_;
  CacheView view_;
  Tensor pool_, table_, host_table_, host_counts_;

  std::vector<int64_t> tokens_;             // By slot: its length in tokens.
  std::vector<std::vector<int64_t>> held_;  // By slot: the blocks that each group holds.
  std::vector<int64_t> first_rotary_row_;   // By slot.
  std::vector<Span> changed_;  // By slot: page table rows not yet copied to the device.

  // The lowest free block is reused first, since the system gives no memory to untouched pages.
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> returned_;
  std::vector<int32_t> holders_;  // By block: how many slots hold it.
  int64_t blocks_ = 0, used_ = 0, peak_ = 0, state_bytes_ = 0;
};

}  // namespace megalith
