#include "backend/cuda/gemm.h"

#include <bit>

#include "backend/cuda/kernels.h"

namespace megalith::cuda {
namespace {

void* pointer_to(ConstSubmatrix matrix) { return reinterpret_cast<void*>(matrix.address()); }

// A row-major [r, c] is the same bytes as a column-major c x r, its transpose.
ColumnMajor column_major(ConstSubmatrix matrix, bool transposed = false) {
  return {matrix.type(),   matrix.columns(), matrix.rows(),
          matrix.stride(), transposed,       alignment_of(matrix.address())};
}

// c = a·b is cᵀ = bᵀ·aᵀ, so the operands change places and keep their own transposes. The result
// goes to `out`.
Gemm describe(const op::MatMul& op, Submatrix out, void* workspace) {
  const ConstSubmatrix addend = op.residual     ? ConstSubmatrix(op.residual)
                                : op.accumulate ? ConstSubmatrix(op.c)
                                                : ConstSubmatrix(out);
  Gemm gemm{.layout = {.a = column_major(op.b, op.transpose_b),
                       .b = column_major(op.a, op.transpose_a),
                       .c = column_major(addend),
                       .d = column_major(out),
                       .bias_alignment = op.bias ? alignment_of(op.bias.address()) : 0},
            .a = pointer_to(op.b),
            .b = pointer_to(op.a),
            .c = pointer_to(addend),
            .d = pointer_to(out),
            .workspace = workspace,
            .alpha = op.scale,
            .beta = op.residual || op.accumulate ? 1.0F : 0.0F,
            .bias = pointer_to(op.bias)};
  if (!op.fp8) return gemm;
  gemm.layout.a.scaling = op.fp8->b_scaling;
  gemm.layout.b.scaling = op.fp8->a_scaling;
  gemm.layout.fast_accumulation = op.fp8->fast_accumulation;
  gemm.a_scales = pointer_to(op.fp8->b_scales);
  gemm.b_scales = pointer_to(op.fp8->a_scales);
  return gemm;
}

// The library's GELU is too rough for fp32, and wants rows of a multiple of 8.
bool suits_gelu(const op::MatMul& op, ActivationKind kind) {
  return kind == ActivationKind::kGeluTanh && op.c.type() != DType::kF32 && op.width() % 8 == 0;
}

Gemm with_gelu(Gemm gemm, Epilogue epilogue, ConstTensor aux) {
  gemm.layout.epilogue = epilogue;
  gemm.layout.aux_alignment = alignment_of(aux.address());
  gemm.aux = pointer_to(aux);
  return gemm;
}

// False, with nothing queued, if the library cannot do the epilogue.
bool multiply_fused(const op::MatMul& op, GemmLibrary& library, Stream& stream) {
  const auto attempt = [&](const Gemm& gemm) {
    if (!library.supports(gemm.layout)) return false;
    library.run(gemm, stream);
    return true;
  };
  const int64_t sums_bytes = op.bias_gradient ? op.bias_gradient->sums.bytes() : 0;
  void* workspace = stream.scratch(kGemmWorkspaceBytes + sums_bytes);

  if (const auto& forward = op.activation) {
    // The library does not promise that it reads c before it writes the same memory as `aux`.
    return suits_gelu(op, forward->kind) && !op.accumulate &&
           attempt(with_gelu(describe(op, forward->y, workspace), Epilogue::kGelu, forward->x));
  }
  if (const auto& back = op.activation_backward) {
    if (!suits_gelu(op, back->kind) || op.bias ||
        !attempt(with_gelu(describe(op, back->dx, workspace), Epilogue::kGeluBackward, back->x)))
      return false;
    if (back->y) execute(op::Activation{back->kind, back->x, back->y}, stream);
    return true;
  }
  if (!op.bias_gradient || op.bias || op.c.type() != DType::kF32) return false;

  // The library overwrites its sums, and a gradient is added to.
  const Tensor total = op.bias_gradient->sums.as(DType::kF32, {1, op.c.rows()});
  const Tensor sums(reinterpret_cast<uintptr_t>(workspace) + kGemmWorkspaceBytes, DType::kF32,
                    total.shape(), Memory::kDevice);
  Gemm gemm = describe(op, op.c, workspace);
  gemm.layout.epilogue = Epilogue::kBiasGradient;
  gemm.layout.bias_alignment = alignment_of(sums.address());
  gemm.bias = pointer_to(sums);
  if (!attempt(gemm)) return false;
  execute(op::DropoutAdd{.branch = sums, .residual = total, .out = total}, stream);
  return true;
}

}  // namespace

uint32_t alignment_of(uintptr_t address) { return 1U << std::countr_zero(address | 256); }

void multiply(const op::MatMul& op, GemmLibrary& library, Stream& stream) {
  MEGALITH_CHECK(op.fp8 || op.a.type() == op.b.type());
  // Beside FP8 inputs, only the bias is an epilogue that every kind of scaling has.
  if (!op.fp8 && multiply_fused(op, library, stream)) return;
  library.run(describe(op, op.c, stream.scratch(kGemmWorkspaceBytes)), stream);
  if (op.activation) execute(*op.activation, stream);
  if (op.activation_backward) execute(*op.activation_backward, stream);
  if (op.bias_gradient) execute(*op.bias_gradient, stream);
}

}  // namespace megalith::cuda
