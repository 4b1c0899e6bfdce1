// Every operation that a back end performs, as a plain value. Being values, they can be checked
// once for all back ends, queued, counted and replayed. Each struct in ops/ has:
//
//   kName        for profiles and errors
//   operands()   its tensors, and what it does with each
//   check()      fails unless they have the right memory, types and shapes, so no kernel need ask
//   flops()      only if it multiplies matrices
//   details()    only if a profile should tell its calls apart
//
// Tensors are in device memory. Those with no stated type share one: fp32, bf16 or fp16. The
// arithmetic is fp32 whatever is stored. Outputs are overwritten unless the comment says "+=".
// A sum runs in a fixed order, so the same call gives the same bits.
#pragma once

#include <variant>

#include "backend/ops/attention.h"
#include "backend/ops/delta_net.h"
#include "backend/ops/dmc.h"
#include "backend/ops/experts.h"
#include "backend/ops/four_bit.h"
#include "backend/ops/fp8.h"
#include "backend/ops/heads.h"
#include "backend/ops/kv_cache.h"
#include "backend/ops/logits.h"
#include "backend/ops/matmul.h"
#include "backend/ops/movement.h"
#include "backend/ops/norm.h"
#include "backend/ops/optimizer.h"
#include "backend/ops/pointwise.h"

// The operations that compute, which are all but Copy. Each back end declares its kernels from
// this.
// clang-format off
#define MEGALITH_FOR_EACH_OP(X)                                                        \
  X(Cast) X(Fill) X(FillNormal) X(Embedding) X(ScatterAdd)                             \
  X(DropoutAdd) X(Rotary) X(Activation) X(ActivationBackward)                          \
  X(ColumnSum) X(Norm) X(NormBackward)                                                 \
  X(Scale) X(Gate) X(GateBackward) X(HeadDot) X(HeadNorm) X(HeadNormBackward)          \
  X(Convolution) X(ConvolutionBackward) X(DeltaGates) X(DeltaGatesBackward)            \
  X(DeltaRule) X(DeltaRuleBackward) X(DeltaSteps)                                      \
  X(MatMul) X(Attention) X(AttentionBackward) X(MergeRuns) X(CachedAttention)          \
  X(AttentionSinks) X(AttentionSinksBackward) X(JoinLatentHeads)                       \
  X(ScaleLastChannel) X(SoftMerge) X(SoftMergeBackward)                                \
  X(Route) X(RouteBackward) X(CountChoices) X(ScaleRows)                               \
  X(SortByExpert) X(SpreadRows) X(SumRows) X(GroupedMatMul)                            \
  X(ExpertActivation) X(ExpertActivationBackward) X(ExpertBias) X(ExpertBiasBackward)  \
  X(Amax) X(Quantize) X(Transpose) X(UpdateAmax) X(Dequantize) X(FourBitMatMul)        \
  X(SoftCap) X(CrossEntropy) X(LogitSummary) X(Dpo) X(Sample) X(LogProbabilities)      \
  X(Sum) X(ClipFactor) X(AdamW)
// clang-format on

namespace megalith {

#define MEGALITH_ALTERNATIVE(Name) , op::Name
using Op = std::variant<op::Copy MEGALITH_FOR_EACH_OP(MEGALITH_ALTERNATIVE)>;
#undef MEGALITH_ALTERNATIVE

}  // namespace megalith
