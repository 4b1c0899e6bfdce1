// The vocabulary-parallel matrix of the embedding or of the LM head. It has one row for each token
// id, and is sharded by id across the tensor ranks.
// With adapters the matrix is frozen, and a few trainable rows may replace its own. Every tensor
// rank holds all the trainable rows, and uses those whose ids fall in its shard.
#pragma once

#include "model/layers/lora.h"

namespace megalith {

// Looks up embeddings in this rank's shard, or projects hidden states onto it.
class TokenMatrix {
 public:
  // Adds "`name`.weight", of `width` columns, and "`name`.rows" if there are `trainable` ids.
  TokenMatrix(const LayerContext& context, const std::string& name, int64_t width,
              std::span<const int32_t> trainable);
  // Returns this matrix as a tied weight of the unit that is being added to the table.
  TokenMatrix tied_copy(ParamTable& table) const;

  Span ids() const { return ids_; }             // The ids in this rank's shard.
  int64_t columns() const { return columns_; }  // The width of its logits, with padding.
  bool is_trained(const Pass& pass) const;

  // out: [tokens, width], with zeros for the ids of other ranks.
  void look_up(const Pass& pass, ConstTensor tokens, Tensor out) const;
  void look_up_backward(const Pass& pass, ConstTensor tokens, ConstTensor d_out) const;

  // x: [tokens, hidden size]. logits: [tokens, columns()].
  void project(const Pass& pass, ConstTensor x, Tensor logits) const;
  // dx may be x.
  void project_backward(const Pass& pass, ConstTensor x, ConstTensor d_logits, Tensor dx) const;

 private:
  // A range of ids in this rank's shard whose trainable rows are consecutive too.
  struct Run {
    Span ids;
    int64_t first_row;

    auto of(auto rows) const { return rows.slice(first_row, ids.size()); }
  };

  auto part(auto matrix, Span ids) const {
    return matrix.slice(ids.first - ids_.first, ids.size());
  }

  Param matrix_, rows_;
  Span ids_;
  int64_t columns_, padding_token_;
  std::vector<Run> runs_;  // In the order of their ids.
};

}  // namespace megalith
