// Declares the CPU kernel of each operation. Highway compiles a kernel file once for each
// instruction set.
#pragma once

#include "backend/cpu/kernel_context.h"
#include "backend/ops.h"

// Kernels keep vectors in arrays, which SVE does not allow, so Arm uses NEON. The other disabled
// targets add nothing for floating point and would only lengthen the build.
#define HWY_DISABLED_TARGETS                                                              \
  (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_SSSE3 | MEGALITH_NEWER_TARGETS | \
   MEGALITH_SPARED_TARGETS)
// For the sanitizers and the linter. AVX2 and scalar code between them take every #if of a kernel.
#ifdef MEGALITH_FEW_TARGETS
#define MEGALITH_SPARED_TARGETS (HWY_AVX3 | HWY_SSE4)
#else
#define MEGALITH_SPARED_TARGETS 0
#endif
#include <hwy/detect_compiler_arch.h>
#if __has_include(<hwy/timer.h>)  // Highway 1.0.5 and later.
#define MEGALITH_NEWER_TARGETS (HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR)
#else
#define MEGALITH_NEWER_TARGETS HWY_AVX3_DL
#endif

namespace megalith::cpu {

void execute(const op::Copy& op, KernelContext& context);
#define MEGALITH_DECLARE_KERNEL(Name) void execute(const op::Name& op, KernelContext& context);
MEGALITH_FOR_EACH_OP(MEGALITH_DECLARE_KERNEL)
#undef MEGALITH_DECLARE_KERNEL

// Up to this many rows of a, packing b costs more than it saves.
inline constexpr int64_t kFewRows = 24;
inline bool has_few_rows(const op::MatMul& op) {
  return op.c.rows() <= kFewRows && op.transpose_b && !op.transpose_a &&
         op.b.stride() == op.depth();
}
struct FewRows : op::MatMul {};  // c = a·bᵀ, as in decoding.
void execute(const FewRows& op, KernelContext& context);
struct Fp8Product : op::MatMul {};
void execute(const Fp8Product& op, KernelContext& context);

// Defines execute() as a call to the best build of `kernel` that this processor runs.
#define MEGALITH_DISPATCH(Operation, kernel)                  \
  HWY_EXPORT(kernel);                                         \
  void execute(const Operation& op, KernelContext& context) { \
    HWY_DYNAMIC_DISPATCH(kernel)(op, context);                \
  }

}  // namespace megalith::cpu
