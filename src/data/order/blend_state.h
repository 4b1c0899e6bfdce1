// Where a run is in each of its data sets. Checkpoints store it. It does no I/O.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace megalith {

// A phase is a stretch of a run that has one blend.
struct BlendState {
  struct Source {
    std::string id;       // Of its tokens.
    double share = 0;     // 0 once it has left the blend.
    int64_t planned = 0;  // The samples that its order was first built for, which fix that order.
    int64_t earlier = 0, taken = 0;  // Its samples in earlier phases, and in this one.
  };

  std::vector<Source> sources;  // Those with a share come first.
  int64_t start = 0, next = 0;  // The run's samples before this phase, and so far.
  int64_t period = 0;           // If not 0, the blend starts over after this many samples.
  // The passes over a source that keep its order. Each later one is shuffled anew.
  int64_t plain_passes = 1;
  int64_t seed = 0, sequence_length = 0;

  size_t active() const;  // How many sources have a share.
  const Source* find(const std::string& id) const;
  bool has_same_blend(const BlendState& other) const;
  // Begins a phase here, with the shares of `blend`. Every source that is known keeps its place.
  BlendState followed_by(BlendState blend) const;
};

// Megatron's blend, computed as it is read: each sample comes from the source that lags furthest
// behind its share. A step forward costs a pass over the sources.
class BlendCursor {
 public:
  explicit BlendCursor(BlendState state);

  // The state before sample `index`, which must be in this phase.
  const BlendState& seek(int64_t index);

  struct Pick {
    size_t source;
    int64_t sample;  // Counted over all phases.
  };
  Pick pick(int64_t index);

 private:
  void recount();
  void advance();

  BlendState state_;
  std::vector<double> shares_, counts_;  // In this period.
  std::deque<int32_t> recent_;           // The latest picks, to step back over.
};

}  // namespace megalith
