// NVIDIA's two libraries of arithmetic, each behind the least interface that serves.
#pragma once

#include <memory>
#include <optional>

#include "backend/cuda/gemm.h"
#include "backend/cuda/layouts.h"
#include "backend/cuda/stream.h"

namespace megalith::cuda {

enum class SdpaPass { kForward, kRepeatableBackward, kAnyBackward };

class SdpaLibrary {
 public:
  virtual ~SdpaLibrary() = default;
  // Builds a plan if there is none yet. Returns the library's reason if it cannot.
  virtual std::optional<std::string> plan(const SdpaLayout& layout, SdpaPass pass) = 0;
  virtual void run(const Sdpa& sdpa, SdpaPass pass, Stream& stream) = 0;
};

std::unique_ptr<SdpaLibrary> open_cudnn();
std::string library_versions();  // "cuBLASLt 13.1.0, cuDNN 9.19.0"

}  // namespace megalith::cuda
