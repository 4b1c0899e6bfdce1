// Initialises or loads parameters in pieces of bounded size. Each rank fills only its own shards,
// without communication.
#pragma once

#include "params/store.h"

namespace megalith {

// Writes values into a ParamStore. It holds staging memory from the scratch arena while it lives.
class ParamInitializer {
 public:
  static constexpr int64_t kPiece = 1 << 20;  // Elements. No valid spec has a longer row.

  // Returns a rectangle of the unsharded parameter, of at most kPiece elements, on the host or
  // device. For a 4-bit parameter, each of its rows is a FourBitRow.
  using Source = std::function<ConstTensor(Span rows, Span columns)>;

  explicit ParamInitializer(const ParamStore& params);

  // Fills this rank's shard of the given rows. Filling a master weight also fills its 16-bit copy,
  // but not an FP8 one. A frozen FP8 weight must be filled all at once.
  void fill(Param param, Role role, Span rows, const Source& source) const;

  // Initialises a parameter. Its random values depend only on the seed, its name and each element's
  // index in the unsharded parameter.
  void initialise(Param param, uint32_t seed) const;
  void initialise(uint32_t seed) const;  // All of them.

 private:
  void put(ConstTensor from, Tensor to) const;
  // The last of the targets covers the most elements.
  void fill(Param param, const std::vector<LocalShard>& targets, Span rows,
            const Source& source) const;
  void fill_fp8(Param param, const LocalShard& target, const Source& source) const;
  void initialise_four_bit(Param param, RandomKey key) const;

  const ParamStore& params_;
  Queue& queue_;
  Arena::Scope scope_;
  Tensor landed_, converted_;
  Tensor wide_, codes_, amax_;  // Room for the largest frozen FP8 matrix.
};

}  // namespace megalith
