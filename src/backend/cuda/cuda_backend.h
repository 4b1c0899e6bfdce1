#pragma once

#include "backend/backend.h"
#include "backend/gpu_options.h"

namespace megalith::cuda {

// The visible GPU of that ordinal. Throws, with the reason alone, if it cannot be used.
std::unique_ptr<Backend> make_backend(const GpuOptions& options);

}  // namespace megalith::cuda
