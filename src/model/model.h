// A spec's units and parameters, in a workspace.
#pragma once

#include <memory>

#include "model/units.h"

namespace megalith {

struct ModelOptions {
  DType type = DType::kF32;
  int64_t positions = 0;  // The longest sequence that it will see.
  bool trainable = false;
  double init_deviation = 0.02;
};

class Model {
 public:
  Model(ModelSpec spec, const ModelOptions& options, Workspace& workspace);
  Model(const Model&) = delete;

  const ModelSpec& spec() const { return spec_; }
  const ParamStore& params() const { return params_; }
  Workspace& workspace() const { return workspace_; }

  // The embedding, the blocks, the head.
  int units() const { return int(units_.size()); }
  int head_index() const { return units() - 1; }
  const Head& head() const { return static_cast<const Head&>(*units_.back()); }

  // body(unit, pass), with the unit's parameters held for that long.
  template <typename Body>
  void call(int index, const Batch& batch, Arena& slot, const Body& body) const {
    const ParamStore::Held held = params_.acquire(index);
    const Arena::Scope scope(workspace_.scratch);
    body(*units_[index], Pass{workspace_.queue(), held, batch, rotary_table_, params_.type(), slot,
                              workspace_.scratch});
  }

  Tensor take_stream(const Batch& batch, Arena& arena) const {
    return arena.take(params_.type(), {batch.size(), spec_.width});
  }

  // What the head would be given, [tokens, width] in `slot`. Nothing is kept for a backward pass.
  ConstTensor infer(const Batch& batch, Arena& slot) const;

 private:
  const ParamTable& build_units(const ModelOptions& options);

  ModelSpec spec_;
  Workspace& workspace_;
  ParamTable table_;
  std::vector<std::unique_ptr<Unit>> units_;
  ParamStore params_;
  Tensor rotary_table_;
};

}  // namespace megalith
