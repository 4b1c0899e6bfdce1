// The memory behind a ParamTable.
#pragma once

#include "backend/workspace.h"
#include "params/table.h"

namespace megalith {

// What is kept for a parameter. All but the weight are fp32; in an fp32 run the master is the
// weight.
enum class Role { kWeight, kMaster, kGradient, kMean, kVariance };

class ParamStore {
 public:
  // Everything starts as zero. Alignment rows and gaps get no gradient, and so stay zero.
  ParamStore(const ParamTable& table, DType type, Workspace& workspace);

  // A unit's parameters, for as long as it is held.
  class Held {
   public:
    Held(const ParamStore& store, int unit) : store_(store), unit_(unit) {}
    Held(const Held&) = delete;

    // In the stored shape. An absent parameter gives an absent tensor.
    ConstTensor weight(Param param) const { return get(param, Role::kWeight); }
    Tensor gradient(Param param) const { return get(param, Role::kGradient); }

   private:
    Tensor get(Param param, Role role) const;

    const ParamStore& store_;
    int unit_;
  };
  Held acquire(int unit) const { return {*this, unit}; }

  const ParamTable& table() const { return table_; }
  DType type() const { return type_; }
  int units() const { return int(units_.size()); }
  const UnitLayout& layout(int unit) const { return units_[unit].layout; }
  Tensor flat(int unit, Role role) const { return units_[unit].buffers[int(role)]; }
  Tensor logical(Param param, Role role) const;  // Without alignment rows.

  // Where a parameter's most exact value is: its master, or its weight if it is frozen.
  Role source_role(Param param) const {
    return table_[param].frozen ? Role::kWeight : Role::kMaster;
  }
  // Draws the masters, each from the seed, its name and its elements' global places.
  void initialise(uint32_t seed) const;
  void round_masters_to_weights() const;

 private:
  struct UnitBuffers {
    UnitLayout layout;
    std::array<Tensor, 5> buffers;  // By Role.
  };
  struct Place {
    int unit;
    int64_t offset;
  };
  Tensor stored(Param param, Role role) const;

  const ParamTable& table_;
  DType type_;
  Queue& queue_;
  std::vector<UnitBuffers> units_;
  std::vector<Place> places_;  // By Param.
};

}  // namespace megalith
