// Parameters as data. This one table drives allocation, initialisation, the optimizer and saving.
#pragma once

#include <string>
#include <vector>

#include "tensor/tensor.h"

namespace megalith {

// A row of the table. Layers hold these and never pointers.
struct Param {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
  bool operator==(const Param&) const = default;
};

struct ParamSpec {
  std::string name;
  Shape shape;               // Global and logical: what a checkpoint holds. Matrices are [out, in].
  int64_t row_multiple = 1;  // Memory holds rows of zeros up to a multiple of this.
  float constant = 0;        // The initial value, or
  float deviation = 0;       // if not 0, the deviation of a normal one.
  bool frozen = false;       // No gradient, master copy or optimizer state.

  bool decays() const { return shape.rank() == 2; }  // Megatron's rule: no gains, no biases.
  Shape stored_shape() const;
};

// A unit's parameters lie in one flat buffer: the decayed, then the undecayed, then the frozen.
// Buffers of gradients and optimizer state have the same layout, without the frozen part.
struct UnitLayout {
  int64_t decayed = 0, trainable = 0, total = 0;  // Where each part ends, in elements.
  std::vector<int64_t> offsets;                   // Of the unit's own parameters, in order.
};

class ParamTable {
 public:
  struct Unit {
    std::vector<Param> own;
    std::vector<Param> borrowed;  // Tied weights, which an earlier unit owns.
  };

  // Later calls to add() and borrow() are for this unit.
  void begin_unit() { units_.emplace_back(); }
  Param add(ParamSpec spec);
  Param borrow(Param tied);
  void freeze_all();

  const ParamSpec& operator[](Param param) const { return specs_[param.index]; }
  Param find(std::string_view name) const;
  std::vector<Param> all() const;
  const std::vector<Unit>& units() const { return units_; }
  UnitLayout layout(int unit) const;

  int64_t count() const;  // Logical elements, tied ones once.

 private:
  std::vector<ParamSpec> specs_;
  std::vector<Unit> units_;
};

}  // namespace megalith
