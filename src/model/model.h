// A model on one rank: the units that a ModelSpec describes, and this rank's shards of their
// parameters in a workspace.
#pragma once

#include <memory>

#include "comm/mesh.h"
#include "model/units.h"

namespace megalith {

struct ModelOptions {
  DType type = DType::kF32;  // Of activations, and of the weights that are trained.
  // The type of frozen matrices, if it differs. The back end must be able to multiply the two
  // types.
  std::optional<DType> frozen_matrix_type;
  std::optional<Fp8Settings> fp8;  // For the matmuls of the blocks.
  int64_t positions = 0;           // The longest sequence that it will see.
  // Its sequences grow, and the caller calls reach(). The rotary tables of a long context are
  // large, and the system gives no memory to rows that are never written.
  bool grows = false;
  bool trainable = false;
  double init_std = 0.02;
  std::optional<double> output_init_std;  // The default is init_std / sqrt(2 · layers).
  MappedTensors mapped;  // Weights read in place. Only for a model that is not trainable.
};

// Builds the units and allocates their parameters. The caller runs the units through call().
class Model {
 public:
  Model(ModelSpec spec, const ModelOptions& options, Workspace& workspace,
        const Mesh& mesh = Mesh::single());
  Model(const Model&) = delete;

  const ModelSpec& spec() const { return spec_; }
  DType type() const { return type_; }
  const std::optional<Fp8Settings>& fp8() const { return fp8_; }
  int64_t positions() const { return positions_; }
  const ParamStore& params() const { return params_; }
  const Mesh& mesh() const { return mesh_; }
  Workspace& workspace() const { return workspace_; }

  // The units are the embedding, then the blocks, then the LM head.
  int units() const { return int(units_.size()); }
  int head_index() const { return units() - 1; }
  const LmHead& head() const { return static_cast<const LmHead&>(*units_.back()); }

  // Fills the rotary tables for sequences of this length.
  void reach(int64_t positions) const;

  // Calls body(unit, pass). Under ZeRO or offload, the caller must have acquired the unit's
  // weights.
  template <typename Body>
  void call(int index, const Batch& batch, Arena& slot, const Body& body) const {
    const Arena::Scope scope(workspace_.scratch);
    body(*units_[index],
         Pass{workspace_.queue(), mesh_, mesh_.tensor(), local_tokens(), mesh_.layout().overlap,
              params_, batch, rotary_tables_[index], type_, fp8_, slot, workspace_.scratch});
  }

  Tensor take_hidden_states(int64_t tokens, Arena& arena) const {
    return arena.take(type_, {local_tokens().size(tokens), spec_.hidden_size});
  }
  // For Batch::shared or its gradient. It is absent if the model has no use for it.
  Tensor take_shared(int64_t tokens, Arena& arena) const {
    return shared_width_ > 0 ? arena.take(type_, {tokens, shared_width_}) : Tensor();
  }

  // Runs all units before the head and returns the hidden states, [tokens, hidden size] in `slot`.
  // Nothing is saved for a backward pass. Under ZeRO, `acquire` fetches each unit's weights.
  ConstTensor infer(Batch batch, Arena& slot,
                    const std::function<void(int unit)>& acquire = {}) const;

 private:
  struct RotaryTable {
    const RotarySpec& rotary;
    QueryScale scale;
    Tensor values;
  };

  void fill(const RotaryTable& table, Span rows) const;
  bool suits_four_bits(const ParamSpec& param) const;
  const ParamTable& build_units(const ModelOptions& options);
  Partition local_tokens() const {
    return mesh_.layout().sequence_parallel ? mesh_.place().tensor : Partition();
  }

  ModelSpec spec_;
  DType type_;
  std::optional<Fp8Settings> fp8_;
  int64_t positions_, shared_width_;
  Workspace& workspace_;
  const Mesh& mesh_;
  ParamTable table_;
  std::vector<std::unique_ptr<Unit>> units_;
  ParamStore params_;
  std::vector<RotaryTables> rotary_tables_;  // By unit. Layers with equal settings share them.
  std::vector<RotaryTable> distinct_tables_;
  mutable int64_t reached_ = 0;
};

}  // namespace megalith
