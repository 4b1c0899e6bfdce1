// Chooses between cuDNN's fused attention and our own kernel, and never in silence.
#pragma once

#include "backend/cuda/libraries.h"
#include "backend/gpu_options.h"

namespace megalith::cuda {

class AttentionRouter {
 public:
  explicit AttentionRouter(const GpuOptions& options) : options_(options) {}

  void run(const op::Attention& op, Stream& stream);
  void run(const op::AttentionBackward& op, Stream& stream);

 private:
  // Why cuDNN cannot do this pass, if it cannot. Refuses where it could, but not repeatably.
  std::optional<std::string> obstacle(const op::Attention& op, bool backward);
  bool fuses(const op::Attention& op, bool backward);
  SdpaPass backward_pass() const {
    return options_.allow_nondeterministic ? SdpaPass::kAnyBackward : SdpaPass::kRepeatableBackward;
  }

  GpuOptions options_;
  std::unique_ptr<SdpaLibrary> cudnn_;  // Opened when first needed.
};

}  // namespace megalith::cuda
