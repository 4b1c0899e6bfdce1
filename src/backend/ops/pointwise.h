// Operations on each element or pair of elements: residual sums, rotary positions and activations.
#pragma once

#include "backend/ops/dropout.h"

namespace megalith::op {

inline Shape activated_shape(ActivationKind kind, ConstTensor x) {
  return {x.rows(), x.columns() / (is_gated(kind) ? 2 : 1)};
}

// out = residual + dropout(branch). With no residual it is also its own backward pass.
struct DropoutAdd {
  ConstTensor branch;  // [tokens, width]
  Dropout dropout;
  ConstTensor residual;  // Optional.
  Tensor out;            // May be either input.

  static constexpr std::string_view kName = "DropoutAdd";
  Operands operands() const {
    return {input(branch), input(dropout.step), input(residual), output(out)};
  }
  void check() const {
    MEGALITH_CHECK(is_matrix(branch) && is_like(out, branch) && dropout.is_valid());
    MEGALITH_CHECK(!residual || is_like(residual, branch));
  }
};

// RoPE: rotates channel i of each query and key head with channel i + pairs, in place.
struct Rotary {
  Heads heads;
  Tensor qkv;               // [tokens, qkv_width]
  ConstTensor positions;    // [tokens] int32
  ConstTensor table;        // [positions, 2·pairs] fp32: a position's cosines, then its sines.
  bool inverse = false;     // The backward pass.
  ConstTensor query_table;  // Like `table`, for queries that it also scales. Optional.

  static constexpr std::string_view kName = "Rotary";
  Operands operands() const {
    return {in_place(qkv), input(positions), input(table).moving(0), input(query_table).moving(0)};
  }
  void check() const {
    MEGALITH_CHECK(holds_heads(qkv, heads) && has_form(positions, DType::kI32, qkv.rows()));
    MEGALITH_CHECK(is_matrix(table) && table.type() == DType::kF32);
    MEGALITH_CHECK(table.columns() % 2 == 0 && table.columns() <= heads.size);
    MEGALITH_CHECK(!query_table || (is_like(query_table, table) && table.columns() == heads.size));
  }
};

// A gated kind takes x as [gate, up], twice y's width, and gives f(gate) · up.
struct Activation {
  ActivationKind kind = ActivationKind::kGeluTanh;
  ConstTensor x;  // [tokens, width]
  Tensor y;

  static constexpr std::string_view kName = "Activation";
  Operands operands() const { return {input(x), output(y)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && has_form(y, x.type(), activated_shape(kind, x)));
  }
};

struct ActivationBackward {
  ActivationKind kind = ActivationKind::kGeluTanh;
  ConstTensor x;
  ConstTensor dy;
  Tensor dx;  // May be dy, if the shapes agree.
  Tensor y;   // Optional. The recomputed activation, which costs little here.

  static constexpr std::string_view kName = "ActivationBackward";
  Operands operands() const { return {input(x), input(dy), output(dx), output(y)}; }
  void check() const {
    MEGALITH_CHECK(is_matrix(x) && is_like(dx, x) &&
                   has_form(dy, x.type(), activated_shape(kind, x)));
    MEGALITH_CHECK(!y || is_like(y, dy));
  }
};

}  // namespace megalith::op
