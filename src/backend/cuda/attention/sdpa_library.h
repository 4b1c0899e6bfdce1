// A minimal interface to cuDNN's attention, which tests can replace.
#pragma once

#include <memory>

#include "backend/cuda/attention/sdpa_layout.h"
#include "backend/cuda/gemm.h"

namespace megalith::cuda {

struct GraphPlan {
  std::optional<std::string> refusal;  // In the library's words.
  int64_t workspace_bytes = 0;
};

// Builds and runs attention graphs.
class SdpaLibrary {
 public:
  virtual ~SdpaLibrary() = default;
  virtual GpuProperties gpu() const = 0;
  virtual const GraphPlan& plan(const SdpaGraph& graph) = 0;  // Built once, which takes seconds.
  virtual void run(const Sdpa& sdpa, Tensor workspace, Stream& stream) = 0;
};

std::unique_ptr<SdpaLibrary> open_cudnn(int sm);
std::string library_versions();  // "cuBLASLt 13.1.0, cuDNN 9.19.0"

}  // namespace megalith::cuda
