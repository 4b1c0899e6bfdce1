// Gathers the ranks' shards into unsharded tensors for saving, in pieces of bounded size.
#pragma once

#include "checkpoint/hf/names.h"
#include "checkpoint/reshard/snapshot.h"
#include "comm/mesh.h"
#include "formats/safetensors.h"
#include "params/store.h"

namespace megalith {

// Collects each piece on the rank that writes it. It holds staging memory from the workspace's host
// arena while it lives.
class ShardGatherer {
 public:
  // Some whole rows of a parameter, of which the file wants `columns` next.
  struct Piece {
    const NamedTensor* layout;
    Role role;
    Span rows, columns;
  };

  ShardGatherer(const ParamStore& params, const Mesh& mesh)
      : ShardGatherer(params, mesh, mesh.world().host(), nullptr) {}
  // With a snapshot it never touches the device, so any thread that has `host` to itself may use
  // it.
  ShardGatherer(const ParamStore& params, const Mesh& mesh, Group& host, const Snapshot* snapshot);

  DType type_of(Param param, Role role) const {
    return role == Role::kWeight ? params_.table()[param].saved_type() : DType::kF32;
  }
  std::vector<Piece> pieces(const NamedTensor& layout, Role role) const;

  // Every rank calls this, for the same pieces in the same order. Only those that keep some of the
  // piece, those on its way and the writer do anything.
  void collect(const Piece& piece, int writer);
  // The writer calls this to output the piece that it collected last.
  void emit(const Piece& piece, const ByteSink& sink);

 private:
  void download(ConstTensor from, Tensor to) const;
  void emit_by_expert(const Piece& piece, std::string_view values, const ByteSink& sink);
  void collect_tile(const Piece& piece, const Tile& tile, int keeper, int writer) const;

  const ParamStore& params_;
  const Mesh& mesh_;
  Group& host_;
  const Snapshot* snapshot_;
  Arena::Scope scope_;
  Tensor passing_, collected_;
  Tensor masters_;    // For those of FP8 weights, which are rounded here.
  std::string band_;  // Buffers a band of a transposed matrix.
};

}  // namespace megalith
