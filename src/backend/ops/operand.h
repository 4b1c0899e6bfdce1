// How an operation lists its tensors, and the tests from which its check() is made.
#pragma once

#include <string_view>
#include <vector>

#include "backend/ops/settings.h"
#include "tensor/tensor.h"

#ifdef __CUDACC__
#define MEGALITH_HOST_DEVICE __host__ __device__
#else
#define MEGALITH_HOST_DEVICE
#endif

namespace megalith::op {

// A tensor of an operation. It may be absent. Profiles and the GPU's start-up check work from
// these.
struct Operand {
  ConstSubmatrix tensor;
  bool is_result =
      false;  // The operation leaves all of it defined, so two devices can be compared.
  int64_t bytes_moved = 0;  // The least that must be read and written.

  // For a table of which only some rows are touched.
  Operand moving(int64_t bytes) const { return {tensor, is_result, bytes}; }
};
using Operands = std::vector<Operand>;

inline Operand input(ConstSubmatrix t) { return {t, false, t.bytes()}; }
inline Operand output(Submatrix t) { return {t, true, t.bytes()}; }
inline Operand in_place(Submatrix t) { return {t, true, 2 * t.bytes()}; }
inline Operand scratch(Submatrix t) { return {t}; }  // Written, and partly undefined afterwards.

// All of these but the last two also require device memory.
inline bool has_form(ConstTensor t, DType type, Shape shape) {
  return t.memory() == Memory::kDevice && t.type() == type && t.shape() == shape;
}
inline bool is_like(ConstTensor t, ConstTensor other) {
  return has_form(t, other.type(), other.shape());
}
inline bool is_floating(ConstTensor t) {
  return t.memory() == Memory::kDevice && is_float(t.type());
}
inline bool is_matrix(ConstTensor t) {
  return is_floating(t) && t.shape().rank() == 2 && t.size() > 0;
}
inline bool is_scalar(ConstTensor t) { return has_form(t, DType::kF32, 1); }
inline bool holds_heads(ConstTensor qkv, Heads heads) {
  return is_matrix(qkv) && heads.query % heads.kv == 0 && qkv.columns() == heads.qkv_width();
}
inline bool widens_to(ConstTensor t, DType type) { return t.type() == type || type == DType::kF32; }
inline bool mirrors(ConstTensor host, ConstTensor t) {
  return host.shape() == t.shape() && host.type() == t.type() && host.memory() == Memory::kHost;
}

}  // namespace megalith::op
