// The table of a model's parameters, which drives allocation, initialisation, the optimizer and
// saving. It lists the whole model on every rank, so that each rank knows the others' shards.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "backend/ops/four_bit.h"
#include "backend/ops/fp8.h"
#include "comm/layout.h"
#include "params/policy.h"
#include "tensor/tensor.h"

namespace megalith {

// A handle to a row of the table. Layers hold these and never pointers.
struct Param {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
  bool operator==(const Param&) const = default;
};

// The dimension along which tensor parallelism shards a parameter.
enum class ShardDim { kNone, kRows, kColumns };

// A rectangle of a parameter, which a tensor rank stores from `stored_row` on.
struct Tile {
  Span rows, columns;
  int64_t stored_row = 0;
};

// Some consecutive rows of a fused matrix, which tensor ranks divide apart from its other rows.
struct Section {
  int64_t rows = 0;
  int64_t most_shards = INT32_MAX;  // Any more ranks than this hold copies.

  Partition shard_of(Partition tensor) const {
    const int shards = int(std::min<int64_t>(tensor.count, most_shards));
    return {tensor.index * shards / tensor.count, shards};
  }
  int64_t rows_on_one_of(int ranks) const { return ceil_div(rows, shard_of({0, ranks}).count); }
};

// One parameter: its shape, sharding, initialisation and optimizer.
struct ParamSpec {
  std::string name;
  Shape shape;  // The unsharded, unpadded shape, as in a checkpoint. Matrices are [out, in].
  ShardDim shard_dim = ShardDim::kNone;
  std::vector<Section> sections;  // Empty, unless it is fused or its shards are limited.
  // If not 0, the rows are those of this many experts, one below another, which the expert ranks
  // divide. The sharding above is then that of each expert.
  int64_t experts = 0;
  int64_t row_multiple = 1;  // Memory holds rows of zeros up to a multiple of this.
  ReductionGroup reduction = ReductionGroup::kData;
  float constant = 0;            // The initial value, if the next two are 0.
  float init_std = 0;            // If not 0, initialise from a normal distribution.
  float bound = 0;               // If not 0, initialise uniformly within this of `constant`.
  bool is_logarithm = false;     // It starts as the logarithm of that uniform draw.
  bool no_weight_decay = false;  // Exempts a matrix from weight decay.
  bool is_linear = false;        // The weight of a block's linear layer.
  bool is_vocabulary = false;    // Has a row for each token, and so may take a decoupled rate.
  bool is_buffer = false;        // Saved with the model, but never trained or counted.
  bool is_always_fp32 = false;

  // Layers do not set the rest.
  int unit = 0;
  DType type = DType::kF32;            // Of the stored weight.
  DType wide_type = DType::kBF16;      // What a weight that is stored in FP8 is cast from.
  std::optional<Scaling> fp8_scaling;  // Set if its matmuls are in FP8, whatever it is stored in.
  FourBitFormat four_bit;              // If its type is k4Bit.
  Optimizer optimizer = Optimizer::kAdamW;
  ConstTensor mapped;  // Its values, if they lie outside the buckets.

  // As in Megatron, norm weights and biases get no weight decay.
  bool decays() const { return shape.rank() == 2 && !no_weight_decay; }
  bool frozen() const { return optimizer == Optimizer::kFrozen; }
  DType saved_type() const { return is_fp8(type) ? wide_type : type; }
  Shape stored_shape(int tensor_ranks, int expert_ranks = 1) const;  // One rank's padded shard.
  std::vector<Tile> tiles(Partition tensor, Partition expert = {}) const;
};

// A flat buffer of those parameters of a unit that share a type, an optimizer and their replicas.
// Reduction, ZeRO and offload work bucket by bucket. The parameters with weight decay lie first.
// Each replica's part starts on an aligned address.
struct BucketLayout {
  int unit = 0;
  Optimizer optimizer = Optimizer::kAdamW;
  DType type = DType::kF32;
  bool of_experts = false;  // It holds a share of experts that the ranks divide.
  std::vector<Param> params;
  int64_t decayed = 0, size = 0;  // In elements.

  bool frozen() const { return optimizer == Optimizer::kFrozen; }
  bool is_trained_fp8() const { return !frozen() && is_fp8(type); }
  int64_t bytes() const { return size * size_of(type); }
  Span part(Partition partition) const { return Span{0, size}.part(partition); }
};

// Matrices, by name, that the device reads in place from mapped files, in their stored type.
using MappedTensors = std::map<std::string, ConstTensor>;

// Collects the parameters that layers declare, and packs them into buckets.
class ParamTable {
 public:
  struct Unit {
    std::vector<Param> own;
    int tied_to = -1;  // The earlier unit whose weight this one is tied to.
  };
  struct Position {
    int bucket = 0;
    Span span;           // Includes its padding.
    int fp8_index = -1;  // In fp8_params().
  };

  ParamTable(const Layout& layout, const MeshCoordinate& place, MappedTensors mapped = {})
      : layout_(layout), place_(place), mapped_(std::move(mapped)) {}
  const Layout& layout() const { return layout_; }
  const MeshCoordinate& place() const { return place_; }

  // Later calls to add() and tie() are for this unit.
  void begin_unit() { units_.emplace_back(); }
  Param add(ParamSpec spec);
  Param tie(Param tied);
  // Lets `policy` set each parameter's types and optimizer. A mapped one keeps its own type.
  void assign(const std::function<void(ParamSpec&)>& policy);
  // Assigns the parameters to buckets. Call it after the last add().
  void pack();

  const ParamSpec& operator[](Param param) const { return specs_[param.index]; }
  Shape stored_shape(Param param) const {
    return (*this)[param].stored_shape(layout_.tensor, layout_.expert);
  }
  // The same in elements of its type, which differs only for a 4-bit matrix.
  Shape shape_in_memory(Param param) const;
  FourBitRow four_bit_row(Param param) const {
    return {stored_shape(param).columns(), (*this)[param].four_bit.double_quant};
  }
  Param find(std::string_view name) const;
  std::vector<Param> all() const;
  const std::vector<Param>& fp8_params() const { return fp8_params_; }  // With an `fp8_scaling`.
  const std::vector<Unit>& units() const { return units_; }
  int64_t count() const;  // The number of elements without padding; tied weights count once.
  int64_t trained_count() const;
  // The optimizer state that any parameter has, each role once.
  std::vector<StateTensor> optimizer_state() const;

  const std::vector<BucketLayout>& buckets() const { return buckets_; }
  const Position& position(Param param) const { return positions_[param.index]; }
  // This rank among those that hold the same bucket, and so which part of it ZeRO gives it.
  Partition replica_of(const BucketLayout& bucket) const {
    return place_.replica_of(bucket.of_experts);
  }
  // Returns the ranges of a bucket that the chosen parameters occupy, with adjacent ranges merged.
  std::vector<Span> spans(const BucketLayout& bucket,
                          const std::function<bool(const ParamSpec&)>& chosen) const;

  // A range of a bucket that holds one shard of a section, of which other tensor ranks hold copies.
  struct Copy {
    Span span;
    Partition shard;
    bool is_first;  // Among the ranks that hold this shard.
  };
  std::vector<Copy> copies_in(const BucketLayout& bucket) const;

  bool runs(int unit) const { return layout_.stage_of(unit) == place_.stage.index; }
  // Whether this stage stores the unit: it runs the unit, or runs one that is tied to it.
  bool keeps(int unit) const;

 private:
  Layout layout_;
  MeshCoordinate place_;
  MappedTensors mapped_;
  std::vector<ParamSpec> specs_;
  std::vector<Unit> units_;
  std::vector<BucketLayout> buckets_;
  std::vector<Param> fp8_params_;
  std::vector<Position> positions_;  // By Param.
};

}  // namespace megalith
