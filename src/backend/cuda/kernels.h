// Declares our own CUDA kernels. Each call queues work on the stream and returns. Matmuls and
// attention have none here, since cuda_backend.cc routes them to the libraries.
#pragma once

#include "backend/cuda/stream.h"
#include "backend/ops.h"

namespace megalith::cuda {

void execute(const op::Copy& op, Stream& stream);
#define MEGALITH_DECLARE_KERNEL(Name) void execute(const op::Name& op, Stream& stream);
MEGALITH_FOR_EACH_OP(MEGALITH_DECLARE_KERNEL)
#undef MEGALITH_DECLARE_KERNEL
void activate_and_quantize(const op::Quantize& op, Stream& stream);  // One that has a prologue.

// Whether this build holds code that the current device can run.
cudaError_t probe_kernels();

}  // namespace megalith::cuda
